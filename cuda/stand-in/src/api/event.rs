//! Events.

use dxpu_cuda_wire::Status;

use super::context::synchronised;
use super::stream::check_event_flags;
use crate::ffi::Out;

export!(
    #[also(cudaEventCreateWithFlags)]
    fn cuEventCreate(out: Out<'_, u64>, flags: u32) {
        // Blocking, untimed, and for other processes, which needs untimed.
        if flags > 7 || flags & 6 == 4 {
            Err(Status::INVALID_VALUE)
        } else {
            call!(cuEventCreate(out, flags))
        }
    }

    fn cudaEventCreate(out: Out<'_, u64>) {
        cuEventCreate(out, 0)
    }

    #[also(cudaEventDestroy, cuEventDestroy)]
    fn cuEventDestroy_v2(event: u64) {
        call!(cuEventDestroy_v2(event))
    }

    #[also(cudaEventRecordWithFlags)]
    #[with(_ptsz)]
    fn cuEventRecordWithFlags(event: u64, stream: u64, flags: u32) {
        check_event_flags(stream, flags)?;
        call!(cuEventRecordWithFlags(event, stream, flags))
    }

    #[also(cudaEventRecord)]
    #[with(_ptsz)]
    fn cuEventRecord(event: u64, stream: u64) {
        cuEventRecordWithFlags(event, stream, 0)
    }

    #[also(cudaEventSynchronize)]
    fn cuEventSynchronize(event: u64) {
        synchronised(call!(cuEventSynchronize(event)))
    }

    #[also(cudaEventQuery)]
    fn cuEventQuery(event: u64) {
        synchronised(call!(cuEventQuery(event)))
    }

    #[also(cuEventElapsedTime_v2, cudaEventElapsedTime, cudaEventElapsedTime_v2)]
    fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: u64, end: u64) {
        call!(cuEventElapsedTime(milliseconds, start, end))
    }
);
