//! Shadow handles. The host makes them up, and the box maps each to the driver's own.

use std::collections::HashMap;

use crate::{Result, Status};

/// What a handle stands for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
#[expect(missing_docs, reason = "CUDA's own names")]
pub enum Kind {
    Stream,
    Event,
    Module,
    Function,
    Pool,
    Graph,
    Node,
    GraphExec,
    Blas,
    BlasLt,
    Matmul,
    Layout,
    Preference,
    Dnn,
    Backend,
    Tensor,
    Filter,
    Activation,
    Dropout,
    Rnn,
    RnnData,
    Sampler,
    CtcLoss,
}

impl Kind {
    /// Whether two handles that were made and set alike can stand for each other.
    pub fn is_descriptor(self) -> bool {
        use Kind::*;
        matches!(
            self,
            Matmul
                | Layout
                | Preference
                | Tensor
                | Filter
                | Activation
                | Dropout
                | Rnn
                | RnnData
                | Sampler
                | CtcLoss
        )
    }
}

struct Entry {
    kind: Kind,
    /// In the box, the library's own handle. On the host, a descriptor's data type.
    real: u64,
    /// The handle that this one ends with, or 0.
    owner: u64,
    has_parts: bool,
}

/// The live handles of one session. No number is used twice, so a stale handle is always caught.
pub struct Handles {
    live: HashMap<u64, Entry>,
    next: u64,
}

/// The most handles that a session may hold.
const LIMIT: usize = 1 << 24;

impl Handles {
    /// The legacy default stream has the handles 0 and 1 at both ends.
    pub const LEGACY_STREAM: u64 = 1;

    /// The host's table. Its handles look like pointers, but lie outside any address space.
    pub fn of_host() -> Self {
        Self { live: HashMap::new(), next: 0x0d00_0000_0000_0000 }
    }

    /// The box's table.
    pub fn of_box() -> Self {
        Self { live: HashMap::new(), next: 0x0e00_0000_0000_0000 }
    }

    /// A number that has never been a handle.
    pub fn fresh(&mut self) -> u64 {
        self.next += 16;
        self.next
    }

    /// Checks that `id` can become a handle.
    pub fn vacant(&self, id: u64) -> Result {
        if id <= Self::LEGACY_STREAM || self.live.contains_key(&id) {
            return Err(Status::INVALID_HANDLE);
        }
        if self.live.len() < LIMIT { Ok(()) } else { Err(Status::OUT_OF_MEMORY) }
    }

    /// Adds a handle, which ends with `owner` unless that is 0.
    pub fn insert(&mut self, id: u64, kind: Kind, real: u64, owner: u64) {
        if let Some(owner) = self.live.get_mut(&owner) {
            owner.has_parts = true;
        }
        self.live.insert(id, Entry { kind, real, owner, has_parts: false });
    }

    /// What a live handle of this kind stands for.
    pub fn get(&self, id: u64, kind: Kind) -> Result<u64> {
        if kind == Kind::Stream && id <= Self::LEGACY_STREAM {
            return Ok(id);
        }
        // A cuBLAS handle holds a cuBLASLt handle, and may be passed as one.
        let fits =
            |entry: &&Entry| entry.kind == kind || (entry.kind, kind) == (Kind::Blas, Kind::BlasLt);
        let entry = self.live.get(&id).filter(fits);
        entry.map(|entry| entry.real).ok_or(Status::INVALID_HANDLE)
    }

    /// Changes what a live handle stands for.
    pub fn set(&mut self, id: u64, real: u64) {
        self.live.entry(id).and_modify(|entry| entry.real = real);
    }

    /// The handle that `id` ends with, or 0.
    pub fn owner(&self, id: u64) -> u64 {
        self.live.get(&id).map_or(0, |entry| entry.owner)
    }

    /// Ends a handle and its parts.
    pub fn remove(&mut self, id: u64) {
        if self.live.remove(&id).is_some_and(|entry| entry.has_parts) {
            self.live.retain(|_, entry| entry.owner != id);
        }
    }

    /// What all live handles of a kind stand for.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = u64> {
        self.live.values().filter(move |entry| entry.kind == kind).map(|entry| entry.real)
    }

    /// Ends every handle.
    pub fn clear(&mut self) {
        self.live.clear();
    }

    /// The handles of objects that the driver named, made up for those that have none yet.
    pub fn name(&mut self, kind: Kind, reals: &[u64], owner: u64) -> Vec<u64> {
        let same_kind = self.live.iter().filter(|(_, entry)| entry.kind == kind);
        let mut known: HashMap<u64, u64> = same_kind.map(|(&id, entry)| (entry.real, id)).collect();
        let name = |real: &u64| {
            *known.entry(*real).or_insert_with(|| {
                let id = self.fresh();
                self.insert(id, kind, *real, owner);
                id
            })
        };
        reals.iter().map(name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_end_with_their_owner() {
        let mut handles = Handles::of_box();
        handles.insert(16, Kind::Graph, 100, 0);
        handles.insert(32, Kind::Node, 200, 16);
        let named = handles.name(Kind::Node, &[200, 300], 16);
        assert_eq!(named[0], 32);
        assert_eq!(handles.get(named[1], Kind::Node), Ok(300));
        assert_eq!(handles.get(32, Kind::Graph), Err(Status::INVALID_HANDLE));
        handles.remove(16);
        assert!(named.iter().all(|&id| handles.get(id, Kind::Node).is_err()));
    }
}
