//! What the host knows of the context, so that it need not ask.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use dxpu_cuda_wire::layout::Kernel;
use dxpu_cuda_wire::{Handles, Host};
use dxpu_tlp::memory::Region;

use super::link::Ticket;
use super::memo::Memo;

/// Ranges of addresses that do not overlap, each with a `T`.
pub(crate) struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Ranges<T> {
    pub(crate) fn insert(&mut self, start: u64, size: u64, value: T) {
        self.0.insert(start, (size, value));
    }

    /// Removes the range that starts here, if `fits` its value.
    pub(crate) fn remove_if(&mut self, start: u64, fits: impl Fn(&T) -> bool) -> Option<(u64, T)> {
        self.0.get(&start).filter(|(_, value)| fits(value))?;
        self.0.remove(&start)
    }

    /// Removes all whose value `fits`, and returns their starts.
    pub(crate) fn remove_all(&mut self, fits: impl Fn(&T) -> bool) -> Vec<u64> {
        self.0.extract_if(.., |_, (_, value)| fits(value)).map(|(start, _)| start).collect()
    }

    /// The range that holds `address`.
    pub(crate) fn around(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (size, value)) = self.0.range(..=address).next_back()?;
        (address - start < *size).then_some((start..start + size, value))
    }

    /// Whether one range holds all of this.
    pub(crate) fn holds(&self, start: u64, size: u64) -> bool {
        self.around(start).is_some_and(|(range, _)| size <= range.end - start)
    }

    pub(crate) fn overlaps(&self, range: Range<u64>) -> bool {
        self.around(range.start).is_some() || self.0.range(range).next().is_some()
    }
}

/// Whose a range of device memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Context(u64),
    /// It is one of this module's variables.
    Module(u64),
}

/// Host memory that asynchronous copies may use after their call has returned.
pub(crate) struct Pinned {
    pub(crate) flags: u32,
    /// Ours, or else the program's own, registered.
    pub(crate) memory: Option<Region>,
}

/// All that a launch needs to know of its kernel.
pub(crate) struct Function {
    pub(crate) limits: Kernel,
    /// The offset and size of each parameter.
    pub(crate) params: Vec<[u32; 2]>,
    pub(crate) name: std::ffi::CString,
    /// Hashes of the launches with attributes that the box has accepted.
    pub(crate) accepted: HashSet<u64>,
}

pub(crate) struct State {
    pub(crate) handles: Handles,
    pub(crate) pinned: Ranges<Pinned>,
    pub(super) request: Vec<u8>,
    /// How many contexts have ended.
    pub(crate) generation: u64,
    pub(crate) known: Known,
}

/// All that ends with the context.
#[derive(Default)]
pub(crate) struct Known {
    pub(super) memo: Memo,
    pub(crate) device: Ranges<Owner>,
    pub(crate) functions: HashMap<u64, Function>,
    pub(crate) functions_by_name: HashMap<(u64, std::ffi::CString), u64>,
    /// The module of each fat binary that the runtime has loaded, and the function of each stub.
    pub(crate) registered: HashMap<u64, u64>,
    /// Copies out that may be under way, and the host memory that each writes.
    pub(crate) copies_out: Vec<(Range<u64>, Arc<Ticket>)>,
    /// Some graph writes host memory, at times that the host does not know.
    pub(crate) graphs_write_host: bool,
    /// The streams on which a capture was begun and has not ended.
    pub(crate) captures: HashSet<u64>,
    /// The context that was current when each stream was made.
    pub(crate) stream_contexts: HashMap<u64, u64>,
    /// The instance and function with which each kernel node was last changed.
    pub(crate) node_changes: HashMap<u64, [u64; 2]>,
    pub(crate) default_pool: u64,
    /// The pool that was set in its place, or 0.
    pub(crate) current_pool: u64,
    /// Modules that were loaded as libraries, and so belong to no context.
    pub(crate) libraries: HashSet<u64>,
    /// The `CUgraphNodeType` of each node that is a child graph only in the box.
    pub(crate) node_types: HashMap<u64, u32>,
    /// Kernel nodes' arguments, and a pointer to each, as a caller was given them.
    pub(crate) node_arguments: HashMap<u64, (Vec<u128>, Vec<u64>)>,
    pub(crate) cudnn: crate::api::dnn::Known,
}

impl State {
    pub(super) fn new() -> Self {
        let (pinned, request, generation, known) = Default::default();
        Self { handles: Handles::of_host(), pinned, request, generation, known }
    }
}

impl Host for State {
    fn handles(&mut self) -> &mut Handles {
        &mut self.handles
    }

    fn is_device(&self, address: u64) -> bool {
        self.known.device.around(address).is_some()
    }
}
