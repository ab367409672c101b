//! A POSIX access list, in the form of Linux's attribute `system.posix_acl_access`.
//!
//! That is a version of 32 bits, and then for each entry a tag and rights of 16 bits and an id of
//! 32, all little-endian. The crates for such lists need the C library libacl, which many hosts
//! lack.

use std::collections::BTreeMap;

const VERSION: u32 = 2;

/// Whom an entry is for. Linux wants the entries in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    tag: u16,
    id: u32,
}

const OWNER: Subject = Subject {
    tag: 0x01,
    id: u32::MAX,
};
const OWNING_GROUP: Subject = Subject {
    tag: 0x04,
    id: u32::MAX,
};
/// The mask limits the rights of all entries between the owner's and itself.
const MASK: Subject = Subject {
    tag: 0x10,
    id: u32::MAX,
};
const OTHERS: Subject = Subject {
    tag: 0x20,
    id: u32::MAX,
};

const fn user(id: u32) -> Subject {
    Subject { tag: 0x02, id }
}

const fn group(id: u32) -> Subject {
    Subject { tag: 0x08, id }
}

const READ_AND_WRITE: u16 = 0o6;

/// The rights of each subject, as the three bits of a mode.
#[derive(Debug, PartialEq)]
pub struct AccessList(BTreeMap<Subject, u16>);

impl AccessList {
    pub fn of_mode(mode: u32) -> AccessList {
        let rights = |shift: u32| (mode >> shift & 0o7) as u16;
        AccessList(
            [
                (OWNER, rights(6)),
                (OWNING_GROUP, rights(3)),
                (OTHERS, rights(0)),
            ]
            .into(),
        )
    }

    pub fn parse(bytes: &[u8]) -> Option<AccessList> {
        let (entries, []) = bytes.strip_prefix(&VERSION.to_le_bytes())?.as_chunks::<8>() else {
            return None;
        };
        let entry = |&bytes: &[u8; 8]| {
            let bits = u64::from_le_bytes(bytes);
            (
                Subject {
                    tag: bits as u16,
                    id: (bits >> 32) as u32,
                },
                (bits >> 16) as u16,
            )
        };
        Some(AccessList(entries.iter().map(entry).collect()))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let entry = |(subject, &rights): (&Subject, &u16)| {
            (u64::from(subject.tag) | u64::from(rights) << 16 | u64::from(subject.id) << 32)
                .to_le_bytes()
        };
        VERSION
            .to_le_bytes()
            .into_iter()
            .chain(self.0.iter().flat_map(entry))
            .collect()
    }

    /// The mode without the named users and groups.
    pub fn plain_mode(&self) -> u32 {
        let rights = |subject: Subject| u32::from(self.rights(subject).unwrap_or(0));
        rights(OWNER) << 6 | rights(OWNING_GROUP) << 3 | rights(OTHERS)
    }

    /// Keeps everyone's rights when another group comes to own the file.
    pub fn change_group(&mut self, old: u32, new: u32) {
        let of_others = self.rights(OTHERS).unwrap_or(0);
        let of_old = self.rights(OWNING_GROUP).unwrap_or(0) | self.rights(group(old)).unwrap_or(0);
        let of_new = self.rights(group(new)).unwrap_or(of_others);
        if of_old != of_others || of_new != of_others {
            self.grant(group(old), of_old);
            self.grant(OWNING_GROUP, of_new);
        }
    }

    /// Lets a former owner go on reading and writing. An owner is taken to be a member of the
    /// file's former group.
    pub fn change_owner(&mut self, old: u32, old_group: u32) {
        let own = self.rights(OWNER).unwrap_or(0);
        let as_member = self.rights(group(old_group)).or(self.rights(OWNING_GROUP));
        let left = self.rights(user(old)).or(as_member).unwrap_or(0);
        if own & READ_AND_WRITE & !left != 0 {
            self.grant(user(old), own);
        }
    }

    /// What an entry allows under the mask.
    fn rights(&self, subject: Subject) -> Option<u16> {
        let mask = self.0.get(&MASK).filter(|_| is_masked(subject));
        Some(self.0.get(&subject)? & mask.unwrap_or(&0o7))
    }

    /// Sets an entry, and widens the mask for it alone.
    fn grant(&mut self, subject: Subject, rights: u16) {
        let mask = self.0.get(&MASK).copied().unwrap_or(0o7);
        let mut needed = rights;
        for (_, other) in self.0.iter_mut().filter(|(other, _)| is_masked(**other)) {
            *other &= mask;
            needed |= *other;
        }
        self.0.extend([(subject, rights), (MASK, needed)]);
    }
}

fn is_masked(subject: Subject) -> bool {
    OWNER < subject && subject < MASK
}

#[test]
fn a_former_owner_and_group_keep_their_rights_and_nobody_gains_any() {
    let mut shared = AccessList::of_mode(0o664);
    shared.change_owner(1, 10);
    assert_eq!(shared, AccessList::of_mode(0o664));

    let mut private = AccessList::of_mode(0o640);
    private.change_group(10, 20);
    assert_eq!(
        (private.rights(group(10)), private.plain_mode()),
        (Some(0o4), 0o600)
    );

    let mut masked = AccessList(
        [
            (OWNER, 6),
            (user(2), 7),
            (OWNING_GROUP, 0),
            (MASK, 4),
            (OTHERS, 0),
        ]
        .into(),
    );
    masked.change_owner(1, 10);
    assert_eq!(
        [user(1), user(2), OWNING_GROUP].map(|subject| masked.rights(subject)),
        [6, 4, 0].map(Some)
    );
    assert_eq!(AccessList::parse(&masked.to_bytes()), Some(masked));
}
