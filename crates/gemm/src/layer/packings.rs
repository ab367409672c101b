//! What has been made from a layer's weights, kept for its next plan.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conv_pack::Result;

/// By their type, and by numbers that tell those of a type apart.
type Table = HashMap<(TypeId, Vec<usize>), Arc<dyn Any + Send + Sync>>;

#[derive(Debug, Default)]
pub struct Packings(Mutex<Table>);

impl Packings {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The packing of this type and key, made by `pack` unless it is there already.
    pub fn get_or_pack<T: Any + Send + Sync>(
        &self,
        key: Vec<usize>,
        pack: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = (TypeId::of::<T>(), key);
        if let Some(packing) = self.table().get(&key).and_then(|packing| packing.clone().downcast().ok()) {
            return Ok(packing);
        }
        // The lock is not held meanwhile, since one packing may need another. Two threads pack twice at worst.
        let packing = Arc::new(pack()?);
        self.table().insert(key, packing.clone());
        Ok(packing)
    }
}

impl Clone for Packings {
    fn clone(&self) -> Packings {
        Packings(Mutex::new(self.table().clone()))
    }
}
