//! What has been made from a layer's weights, for its next plan.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use conv_pack::Result;

/// The weights that one part of a layer has. Which parts a transposed layer has depends on the
/// image size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    pub first_tap: usize,
    pub kernel: [usize; 3],
    pub phases: [usize; 3],
    pub phases_last: bool,
}

type Anything = dyn Any + Send + Sync;

/// How long a packing is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeping {
    /// As long as the layer lives. This is for what is small, but takes a pass over the weights.
    Always,
    WhileInUse,
}

/// What tells the packings of a layer apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    type_id: TypeId,
    part: Selection,
    variant: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
struct Store {
    table: HashMap<Key, Weak<Anything>>,
    lasting: Vec<Arc<Anything>>,
}

#[derive(Debug, Default)]
pub struct Packings(Mutex<Store>);

impl Packings {
    fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The packing of this type, part and variant, made by `pack` unless it is there already.
    pub fn get_or_pack<T: Any + Send + Sync>(
        &self,
        part: Selection,
        variant: &[usize],
        keeping: Keeping,
        pack: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = Key {
            type_id: TypeId::of::<T>(),
            part,
            variant: variant.to_vec(),
        };
        if let Some(packing) = self
            .store()
            .table
            .get(&key)
            .and_then(|packing| packing.upgrade()?.downcast().ok())
        {
            return Ok(packing);
        }
        // The lock is not held meanwhile, since one packing may need another. Two threads pack
        // twice at worst.
        let packing = Arc::new(pack()?);
        self.insert(key, packing.clone(), keeping);
        Ok(packing)
    }

    fn insert(&self, key: Key, packing: Arc<Anything>, keeping: Keeping) {
        let mut store = self.store();
        // Sweeping only when the table is full keeps the many parts of a transposed layer from
        // taking quadratic time.
        if store.table.len() == store.table.capacity() {
            store.table.retain(|_, packing| packing.strong_count() > 0);
        }
        store.table.insert(key, Arc::downgrade(&packing));
        if keeping == Keeping::Always {
            store.lasting.push(packing);
        }
    }
}

impl Clone for Packings {
    fn clone(&self) -> Packings {
        Packings(Mutex::new(self.store().clone()))
    }
}
