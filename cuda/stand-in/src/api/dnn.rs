//! cuDNN. A back-end descriptor that describes a plan is made once, and the host waits to hear
//! whether the plan is possible. A variant pack is made for every execution, and never waits.

use std::collections::{HashMap, HashSet};
use std::ffi::c_char;

use dxpu_cuda_wire::calls::{DNN_TYPE_DESCRIPTOR, DNN_TYPE_HANDLE, count_labels};
use dxpu_cuda_wire::{Host, Kind, Library, Mode, Result, Status, cudnn_rows};

use super::maths::{forward, open};
use crate::ffi::{In, Out, unsupported};
use crate::session::state;

/// `CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR` and `CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS`.
const VARIANT_PACK: u32 = 16;
const DATA_POINTERS: u32 = 1001;

#[derive(Default)]
pub(crate) struct Known {
    streams: HashMap<u64, u64>,
    /// Each variant pack, with its data pointers if any of them is the host's.
    packs: HashMap<u64, Vec<u64>>,
    /// The kinds of descriptor that the box has made before.
    kinds: HashSet<u32>,
    /// The plans that have run before.
    proven: HashSet<u64>,
}

cudnn_rows!(forward);

/// Sends a pack's data pointers. Returns whether any points to a host's scalar, passed by value.
fn send_pointers(pack: u64, pointers: &[u64], again: bool) -> Result<bool> {
    let entries = {
        let state = state()?;
        let entry = |&pointer: &u64| {
            // An empty tensor may point just past its allocation.
            if pointer < 4096 || state.is_device(pointer) || state.is_device(pointer - 1) {
                return Ok([0, pointer]);
            }
            // Only the plan knows its size, which is at most 8 bytes, and it cannot span two pages.
            let (mut value, size) = ([0; 8], (4096 - pointer as usize % 4096).min(8));
            value[..size].copy_from_slice(In::at(pointer).slice(size)?);
            Ok([1, u64::from_le_bytes(value)])
        };
        pointers.iter().map(entry).collect::<Result<Vec<_>>>()?
    };
    call!(DnnSetPointers(pack, entries.len(), &entries[..], again))?;
    Ok(entries.iter().any(|[by_value, _]| *by_value != 0))
}

/// The batch size and the count of labels, which say how long a CTC loss's host arrays are.
fn ctc_sizes(probabilities: u64, label_lengths: In<'_, i32>) -> Result<(u32, u32)> {
    let (mut data_type, mut rank, mut sizes, mut strides) = (0u32, 0u32, [0u32; 3], [0u32; 3]);
    call!(cudnnGetTensorNdDescriptor(
        probabilities,
        3,
        &mut data_type,
        &mut rank,
        &mut sizes,
        &mut strides
    ))?;
    if rank != 3 {
        return Err(Status::INVALID_VALUE);
    }
    let count = count_labels(label_lengths.slice(sizes[1] as usize)?);
    Ok((sizes[1], count.ok_or(Status::INVALID_VALUE)?))
}

export!(
    /// A `float` fills half of its register, and the rest would make like descriptors differ.
    fn cudnnSetDropoutDescriptor(
        dropout: u64,
        dnn: u64,
        share: f32,
        states: u64,
        size: u64,
        seed: u64,
    ) {
        call!(cudnnSetDropoutDescriptor(dropout, dnn, share.to_bits(), states, size, seed))
    }

    fn cudnnRestoreDropoutDescriptor(
        dropout: u64,
        dnn: u64,
        share: f32,
        states: u64,
        size: u64,
        seed: u64,
    ) {
        call!(cudnnRestoreDropoutDescriptor(dropout, dnn, share.to_bits(), states, size, seed))
    }

    fn cudnnGetCTCLossWorkspaceSize(
        dnn: u64,
        probabilities: u64,
        gradients: u64,
        labels: In<'_, i32>,
        label_lengths: In<'_, i32>,
        input_lengths: In<'_, i32>,
        algorithm: u32,
        loss: u64,
        size: Out<'_, u64>,
    ) {
        let (batch, count) = ctc_sizes(probabilities, label_lengths)?;
        call!(cudnnGetCTCLossWorkspaceSize(
            dnn,
            probabilities,
            gradients,
            labels,
            label_lengths,
            input_lengths,
            algorithm,
            loss,
            size,
            batch,
            count
        ))
    }

    fn cudnnCTCLoss(
        dnn: u64,
        probabilities_tensor: u64,
        probabilities: u64,
        labels: In<'_, i32>,
        label_lengths: In<'_, i32>,
        input_lengths: In<'_, i32>,
        costs: u64,
        gradients_tensor: u64,
        gradients: u64,
        algorithm: u32,
        loss: u64,
        workspace: u64,
        workspace_size: u64,
    ) {
        let (batch, count) = ctc_sizes(probabilities_tensor, label_lengths)?;
        call!(cudnnCTCLoss(
            dnn,
            probabilities_tensor,
            probabilities,
            labels,
            label_lengths,
            input_lengths,
            costs,
            gradients_tensor,
            gradients,
            algorithm,
            loss,
            workspace,
            workspace_size,
            batch,
            count
        ))
    }

    fn cudnnSetStream(dnn: u64, stream: u64) {
        call!(cudnnSetStream(dnn, stream))?;
        state()?.known.cudnn.streams.insert(dnn, stream);
        Ok(())
    }

    fn cudnnGetStream(dnn: u64, stream: Out<'_, u64>) {
        let state = state()?;
        state.handles.get(dnn, Kind::Dnn)?;
        stream.set(state.known.cudnn.streams.get(&dnn).copied().unwrap_or(0))
    }

    fn cudnnBackendCreateDescriptor(kind: u32, out: Out<'_, u64>) {
        open(Library::Cudnn)?;
        let mode = state()?.known.cudnn.kinds.contains(&kind).then_some(Mode::Post);
        exchange!(mode, cudnnBackendCreateDescriptor(kind, out)).result?;
        let known = &mut state()?.known.cudnn;
        known.kinds.insert(kind);
        if kind == VARIANT_PACK {
            known.packs.insert(out.get()?, Vec::new());
        }
        Ok(())
    }

    fn cudnnBackendDestroyDescriptor(descriptor: u64) {
        if descriptor == 0 {
            return Ok(());
        }
        call!(cudnnBackendDestroyDescriptor(descriptor))?;
        let known = &mut state()?.known.cudnn;
        known.packs.remove(&descriptor);
        known.proven.remove(&descriptor);
        Ok(())
    }

    /// Callers try attributes that cuDNN may refuse, and go on without them, so most of these wait.
    fn cudnnBackendSetAttribute(
        descriptor: u64,
        name: u32,
        kind: u32,
        count: u64,
        values: In<'_, u64>,
    ) {
        let is_pack = state()?.known.cudnn.packs.contains_key(&descriptor);
        let mode = (!is_pack).then_some(Mode::Wait);
        match kind {
            DNN_TYPE_HANDLE => {
                exchange!(mode, DnnSetHandle(descriptor, name, values.get()?)).result
            }
            DNN_TYPE_DESCRIPTOR => {
                exchange!(mode, DnnSetDescriptors(descriptor, name, count, values)).result
            }
            _ if is_pack && name == DATA_POINTERS => {
                let pointers = values.slice(count as usize)?;
                let kept = if send_pointers(descriptor, pointers, false)? { pointers } else { &[] };
                state()?.known.cudnn.packs.insert(descriptor, kept.to_vec());
                Ok(())
            }
            _ => {
                exchange!(mode, cudnnBackendSetAttribute(descriptor, name, kind, count, values))
                    .result
            }
        }
    }

    fn cudnnBackendFinalize(descriptor: u64) {
        let mode = state()?.known.cudnn.packs.contains_key(&descriptor).then_some(Mode::Post);
        exchange!(mode, cudnnBackendFinalize(descriptor)).result
    }

    /// Callers claim more room than they have, knowing how many there are, so only those are written.
    fn cudnnBackendGetAttribute(
        descriptor: u64,
        name: u32,
        kind: u32,
        room: u64,
        count: Out<'_, u64>,
        values: Out<'_, u8>,
    ) {
        let (room, mut found) = (if values.is_null() { 0 } else { room }, 0u64);
        match kind {
            DNN_TYPE_HANDLE => return unsupported("reading a cuDNN handle from a descriptor"),
            DNN_TYPE_DESCRIPTOR => {
                call!(DnnGetDescriptors(descriptor, name, room, &mut found, values))?
            }
            _ => {
                let reply = ask!(DnnGetValues(descriptor, name, kind, room))?;
                let (head, bytes) = reply.split_first_chunk().ok_or(Status::UNKNOWN)?;
                let fits = bytes.len() as u128
                    <= u128::from(room) * dxpu_cuda_wire::calls::size_of_attribute(kind.into());
                values.set_all(Some(bytes).filter(|_| fits).ok_or(Status::UNKNOWN)?)?;
                found = u64::from_le_bytes(*head);
            }
        }
        count.offer(found);
        Ok(())
    }

    /// A plan's first run waits, because callers try plans until one works.
    fn cudnnBackendExecute(dnn: u64, plan: u64, pack: u64) {
        let (pointers, proven) = {
            let known = &state()?.known.cudnn;
            (known.packs.get(&pack).cloned().unwrap_or_default(), known.proven.contains(&plan))
        };
        if !pointers.is_empty() {
            send_pointers(pack, &pointers, true)?;
        }
        exchange!(proven.then_some(Mode::Post), cudnnBackendExecute(dnn, plan, pack)).result?;
        state()?.known.cudnn.proven.insert(plan);
        Ok(())
    }
);

#[unsafe(no_mangle)]
extern "C" fn cudnnGetLastErrorString(text: Out<'_, u8>, size: u64) {
    let _ = text.set_text(b"", size as usize);
    let _ = open(Library::Cudnn).and_then(|_| call!(DnnLastError(text, size)));
}

/// The name of the status's category, which is its thousands.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetErrorString(code: u32) -> *const c_char {
    let name = match code {
        0 => c"CUDNN_STATUS_SUCCESS",
        1001 => c"CUDNN_STATUS_NOT_INITIALIZED",
        1002 => c"CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
        1008 => c"CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED",
        2000..3000 => c"CUDNN_STATUS_BAD_PARAM",
        3000..4000 => c"CUDNN_STATUS_NOT_SUPPORTED",
        4004 => c"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        4000..5000 => c"CUDNN_STATUS_INTERNAL_ERROR",
        5000..6000 => c"CUDNN_STATUS_EXECUTION_FAILED",
        _ => c"CUDNN_UNKNOWN_STATUS",
    };
    name.as_ptr()
}
