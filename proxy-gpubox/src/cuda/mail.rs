//! The way of a [`Message`] to the data thread.
//!
//! A program waits for most completions, so those go in a [`Queue`], which is quicker than a
//! channel. Any other message goes in the channel, and leaves a mark in the queue to keep its turn.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use dxpu_cuda_wire::layout::PART_SIZE;
use dxpu_cuda_wire::{Queue, Record, records};

use super::staging::Message;

pub(super) struct Outbox(Arc<Queue>, Mutex<Sender<Message>>);

pub(super) struct Inbox {
    queue: Arc<Queue>,
    others: Receiver<Message>,
    batch: Vec<u8>,
    taken: usize,
}

pub(super) fn open() -> (Outbox, Inbox) {
    let (queue, (sender, others)) = (Arc::default(), channel());
    (
        Outbox(Arc::clone(&queue), sender.into()),
        Inbox { queue, others, batch: Vec::new(), taken: 0 },
    )
}

impl Outbox {
    pub(super) fn send(&self, message: Message) {
        match message {
            Message::Complete { id: id @ 1.., status: 0, bytes } if bytes.len() <= PART_SIZE => {
                self.0.push(Record { opcode: 0, id, bytes: &bytes });
            }
            // With the host gone there is nobody to tell.
            other => {
                // Held until the mark is made, so that no other message takes its turn.
                let others = self.1.lock().unwrap_or_else(PoisonError::into_inner);
                if others.send(other).is_ok() {
                    self.0.push(Record { opcode: 0, id: 0, bytes: &[] });
                }
            }
        }
    }
}

impl Inbox {
    pub(super) fn try_receive(&mut self) -> Option<Message> {
        if self.taken == self.batch.len() {
            self.queue.take(&mut self.batch);
            self.taken = 0;
        }
        let (Record { id, bytes, .. }, size) = records(&self.batch[self.taken..]).next()?;
        self.taken += size;
        match id {
            0 => self.others.try_recv().ok(),
            _ => Some(Message::Complete { id, status: 0, bytes: bytes.to_vec() }),
        }
    }
}
