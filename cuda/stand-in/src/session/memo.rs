//! Answers that the box has given before.
//!
//! A library's user makes new descriptors for every call, so their handles never repeat. What
//! repeats is how they were made and set. So each handle has a fingerprint of that, and a request
//! is remembered with fingerprints in place of its handles. A setter changes the fingerprint, and
//! so no answer ever needs to be forgotten.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use dxpu_cuda_wire::{Call, Kind, Mode, Param, calls};

/// The most answers kept. Past it, all are dropped and learnt again.
const LIMIT: usize = 1 << 16;

#[derive(Default)]
struct Object {
    origin: u64,
    /// Each setting that was made, by opcode and key, in the order of their last change.
    settings: Vec<((u16, u64), u64)>,
    fingerprint: u64,
    /// The dropout descriptor that a recurrent network's points to, which may be set again later.
    dropout: u64,
}

#[derive(Default)]
pub(super) struct Memo {
    hasher: RandomState,
    /// A handle that is not here is its own fingerprint. 0 stands for the context.
    objects: HashMap<u64, Object>,
    answers: HashMap<Vec<u8>, Vec<u8>>,
    /// The opcode, request and reply of the last call, if it [`fills`] descriptors.
    last: Option<(u16, Vec<u8>, Vec<u8>)>,
}

/// Whether a getter also sets descriptors, so that the box must make it even if its answer is known.
pub(super) fn fills(call: &Call) -> bool {
    call.params.iter().any(|param| matches!(param, Param::Filled(_)))
}

/// The device address that a request puts in a matrix product's descriptor. It changes from step to
/// step, and cuBLASLt's answers depend only on whether there is one, and on its alignment up to 256.
fn address_set(call: &Call, request: &[u8], value: &[u8]) -> Option<u64> {
    let sets_one = call.opcode == calls::cublasLtMatmulDescSetAttribute.opcode
        && calls::is_matmul_address(setting(call, request));
    value.try_into().ok().filter(|_| sets_one).map(u64::from_le_bytes)
}

/// Which of an object's settings a setter changes.
fn setting(call: &Call, request: &[u8]) -> u64 {
    call.fields(request).find(|(param, _)| *param == Param::Key).map_or(0, |(_, key)| key)
}

impl Memo {
    fn fingerprint(&self, id: u64) -> u64 {
        match self.objects.get(&id) {
            Some(object) if object.dropout == 0 => object.fingerprint,
            Some(object) => {
                self.hasher.hash_one((object.fingerprint, self.fingerprint(object.dropout)))
            }
            None => id,
        }
    }

    /// The request, with fingerprints for handles. A setter's success does not depend on what its
    /// object was set to before, so there the object's origin stands for it.
    pub(super) fn key(&self, call: &Call, request: &[u8]) -> Vec<u8> {
        let (subject, sets) = (call.subject(request), call.mode != Mode::Get);
        let fingerprint = |id| match self.objects.get(&id) {
            Some(object) if sets && id == subject => object.origin,
            _ => self.fingerprint(id),
        };
        let mut key = Vec::with_capacity(request.len() + 10);
        key.extend(call.opcode.to_le_bytes());
        key.extend(if subject == 0 { fingerprint(0) } else { 0 }.to_le_bytes());
        for (param, word) in call.fields(request) {
            let word = match param {
                Param::Handle(_) | Param::Maybe(_) if word != 0 => fingerprint(word),
                Param::New(_) => 0,
                Param::Filled(_) => (word != 0).into(),
                _ => word,
            };
            key.extend(word.to_le_bytes());
        }
        let arrays = &request[call.params.len() * 8..];
        match address_set(call, request, arrays) {
            Some(address) => key.extend([(address != 0).into(), address as u8]),
            None => key.extend_from_slice(arrays),
        }
        key
    }

    pub(super) fn answer(&self, key: &[u8]) -> Option<&[u8]> {
        self.answers.get(key).map(Vec::as_slice)
    }

    pub(super) fn learn(&mut self, key: Vec<u8>, reply: &[u8]) {
        if self.answers.len() >= LIMIT {
            self.answers.clear();
        }
        self.answers.insert(key, reply.to_vec());
    }

    /// PyTorch asks where each weight of a recurrent network is a hundred times in a row.
    pub(super) fn expect_again(&mut self, call: &Call, request: &[u8], reply: &[u8]) {
        self.last = Some((call.opcode, request.to_vec(), reply.to_vec()));
    }

    /// The reply, if this request was the last one too. Making it again would change nothing.
    pub(super) fn repeated(&self, call: &Call, request: &[u8]) -> Option<&[u8]> {
        let (opcode, last, reply) = self.last.as_ref()?;
        (*opcode == call.opcode && last == request).then_some(reply)
    }

    /// Notes what a call that succeeded, or was posted, did to its objects.
    pub(super) fn note(&mut self, call: &Call, request: &[u8]) {
        self.last = None;
        for (index, (param, id)) in call.fields(request).enumerate() {
            let origin = match param {
                Param::New(kind) if kind.is_descriptor() => {
                    self.hasher.hash_one(self.key(call, request))
                }
                Param::Filled(_) if id != 0 => {
                    // The call may leave some of it as it was.
                    self.hasher.hash_one((self.fingerprint(id), self.key(call, request), index))
                }
                Param::Free(_) => {
                    self.objects.remove(&id);
                    continue;
                }
                _ => continue,
            };
            self.objects.insert(id, Object { origin, fingerprint: origin, ..Object::default() });
        }
        if matches!(call.mode, Mode::Set | Mode::Describe) {
            let (setting, subject) = ((call.opcode, setting(call, request)), call.subject(request));
            let value = self.hasher.hash_one(self.key(call, request));
            let object = self
                .objects
                .entry(subject)
                .or_insert_with(|| Object { origin: subject, ..Object::default() });
            object.settings.retain(|(other, _)| *other != setting);
            object.settings.push((setting, value));
            object.fingerprint = self.hasher.hash_one((object.origin, &object.settings));
            let dropout =
                call.fields(request).find(|(param, _)| *param == Param::Maybe(Kind::Dropout));
            object.dropout = dropout.map_or(object.dropout, |(_, id)| id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key of a question about a new tensor descriptor, after it was given these batch sizes.
    fn key_after(memo: &mut Memo, tensor: u64, batches: &[u64]) -> Vec<u8> {
        memo.note(&calls::cudnnCreateTensorDescriptor, bytemuck::bytes_of(&tensor));
        for &batch in batches {
            memo.note(
                &calls::cudnnSetTensor4dDescriptor,
                bytemuck::bytes_of(&[tensor, 0, 0, batch, 3, 8, 8]),
            );
        }
        memo.key(&calls::cudnnGetTensorNdDescriptor, bytemuck::bytes_of(&[tensor, 4, 0, 0, 0, 0]))
    }

    #[test]
    fn descriptors_match_exactly_when_they_end_up_set_alike() {
        let memo = &mut Memo::default();
        let first = key_after(memo, 16, &[64]);
        assert_eq!(key_after(memo, 32, &[64]), first);
        assert_eq!(key_after(memo, 48, &[32, 64]), first);
        assert_ne!(key_after(memo, 64, &[64, 32]), first);
        assert_ne!(key_after(memo, 80, &[]), first);
    }
}
