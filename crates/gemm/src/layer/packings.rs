//! What has been made from a layer's weights, kept for its next plan.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conv_pack::Result;

/// The weights that one part of a layer has. Which parts a transposed layer has depends on the image size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    pub first_tap: usize,
    pub kernel: [usize; 3],
    pub phases: [usize; 3],
    pub phases_last: bool,
}

/// By their type, by the part of the layer that they are for, and by their variant.
type Table = HashMap<(TypeId, Selection, Vec<usize>), Arc<dyn Any + Send + Sync>>;

#[derive(Debug, Default)]
pub struct Packings(Mutex<Table>);

impl Packings {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The packing of this type, part and variant, made by `pack` unless it is there already.
    pub fn get_or_pack<T: Any + Send + Sync>(
        &self,
        part: Selection,
        variant: &[usize],
        pack: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = (TypeId::of::<T>(), part, variant.to_vec());
        if let Some(packing) = self.table().get(&key).and_then(|packing| packing.clone().downcast().ok()) {
            return Ok(packing);
        }
        // The lock is not held meanwhile, since one packing may need another. Two threads pack twice at worst.
        let packing = Arc::new(pack()?);
        self.table().insert(key, packing.clone());
        Ok(packing)
    }

    /// Drops the packings for a variant that no plan holds. The others are few, whatever the image sizes.
    pub fn forget_unused_tiles(&self) {
        self.table().retain(|(_, _, variant), packing| variant.is_empty() || Arc::strong_count(packing) > 1);
    }
}

impl Clone for Packings {
    fn clone(&self) -> Packings {
        Packings(Mutex::new(self.table().clone()))
    }
}
