//! The program's host functions, run in order on a thread of their own, as CUDA runs them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use dxpu_cuda_wire::{Result, Status};

use super::link::Link;
use crate::ffi::lock;

/// Given the error that ended the context, if that came before its turn.
type Function = Arc<dyn Fn(Result) + Send + Sync>;

/// How often to look whether the context is lost.
const LOOK_EVERY: Duration = Duration::from_millis(100);

thread_local! {
    /// This thread runs the host functions.
    pub(super) static INSIDE: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Table {
    /// Each with whether it is in a graph, and so is called many times.
    functions: BTreeMap<u64, (Function, bool)>,
    last_number: u64,
}

#[derive(Default)]
pub(crate) struct Callbacks {
    table: Mutex<Table>,
    due: OnceLock<Sender<u64>>,
}

impl Callbacks {
    /// Returns the number by which the box will ask for it.
    pub(super) fn add(
        &'static self,
        link: &'static Link,
        function: Function,
        in_graph: bool,
    ) -> u64 {
        self.due.get_or_init(|| {
            let (due, numbers) = channel();
            super::spawn("dxpu-callbacks", move || self.serve(&numbers, link));
            due
        });
        let mut table = lock(&self.table);
        table.last_number += 1;
        let number = table.last_number;
        table.functions.insert(number, (function, in_graph));
        number
    }

    pub(super) fn call(&self, number: u64) {
        self.due.get().map(|due| due.send(number));
    }

    pub(crate) fn remove(&self, number: u64) {
        lock(&self.table).functions.remove(&number);
    }

    fn serve(&self, numbers: &Receiver<u64>, link: &Link) {
        INSIDE.set(true);
        loop {
            match (numbers.recv_timeout(LOOK_EVERY), link.check()) {
                (Ok(number), _) => self.run(number, link),
                (Err(_), Ok(()) | Err(Status::DEINITIALIZED)) => {}
                // The program may be waiting for one of them, and making no other call.
                (Err(_), lost) => {
                    let waiting = std::mem::take(&mut lock(&self.table).functions);
                    waiting.values().for_each(|(function, _)| function(lost));
                }
            }
        }
    }

    fn run(&self, number: u64, link: &Link) {
        let found = lock(&self.table).functions.get(&number).cloned();
        if let Some((function, in_graph)) = found {
            function(link.check());
            if !in_graph {
                self.remove(number);
            }
        }
        link.callbacks_run.fetch_add(1, Ordering::SeqCst);
        link.bell.ring();
    }

    /// Whether any may still run, and so may write any of the host's memory.
    pub(crate) fn any(&self) -> bool {
        !lock(&self.table).functions.is_empty()
    }

    pub(super) fn clear(&self) {
        lock(&self.table).functions.clear();
    }
}
