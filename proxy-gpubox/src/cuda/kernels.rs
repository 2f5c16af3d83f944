//! Modules, and launching their kernels.

use std::collections::HashMap;
use std::ffi::CStr;

use dxpu_cuda_wire::layout::{Kernel, LaunchAttribute, Shape, is_plain_jit_option};
use dxpu_cuda_wire::{Kind, Result, Status, image};

use super::driver::cu;
use super::kept;
use super::session::{Request, Session};

/// `CU_JIT_ERROR_LOG_BUFFER`; the next option is its size.
const ERROR_LOG: u32 = 5;
/// `CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK` and `…_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MAX_THREADS: u32 = 0;
const MAX_SHARED: u32 = 8;
/// `CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH`; height and depth follow.
const CLUSTER_WIDTH: u32 = 11;

#[derive(Default)]
pub(super) struct Kernels {
    /// The offset and size of each parameter, by real function.
    params: HashMap<u64, Vec<[u32; 2]>>,
    /// The launch in hand's `kernelParams`.
    pointers: Vec<u64>,
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    shape: Shape,
    stream: u64,
    attributes: u64,
    count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Default)]
#[repr(C)]
struct KernelNode {
    function: u64,
    shape: Shape,
    params: u64,
    unused: [u64; 3],
}

impl Kernels {
    /// Points at each of a kernel's parameters among the `length` bytes at `packed`.
    fn unpack(&mut self, function: u64, length: u64, packed: u64) -> Result<u64> {
        let params = self.params.get(&function).ok_or(Status::INVALID_HANDLE)?;
        if params.iter().any(|[offset, size]| u64::from(offset + size) > length) {
            return Err(Status::INVALID_VALUE);
        }
        self.pointers.clear();
        self.pointers.extend(params.iter().map(|&[offset, _]| packed + u64::from(offset)));
        Ok(if params.is_empty() { 0 } else { self.pointers.as_ptr() as u64 })
    }
}

/// A launch's description, from a shape and the attributes at these indices.
fn configure(
    request: &Request<'_>,
    shape: usize,
    attributes: usize,
    stream: u64,
) -> Result<LaunchConfig> {
    let list: &[LaunchAttribute] = bytemuck::cast_slice(request.frame.bytes(attributes));
    if !list.iter().all(LaunchAttribute::is_plain) {
        return Err(Status::NOT_SUPPORTED);
    }
    let attributes = if list.is_empty() { 0 } else { list.as_ptr() as u64 };
    Ok(LaunchConfig {
        shape: request.frame.value(shape),
        stream,
        attributes,
        count: list.len() as u32,
    })
}

/// Hands `compile` the count, keys and values of the host's options and ours, and appends the
/// compiler's log to `reply`.
fn with_jit_options<T>(
    options: &[[u64; 2]],
    reply: &mut Vec<u8>,
    compile: impl FnOnce(usize, *const u32, *mut u64) -> Result<T>,
) -> Result<T> {
    if !options.iter().all(|&[key, _]| is_plain_jit_option(key)) {
        return Err(Status::NOT_SUPPORTED);
    }
    let mut log = vec![0u8; 16 << 10];
    let ours = [(ERROR_LOG, log.as_mut_ptr() as u64), (ERROR_LOG + 1, log.len() as u64 - 1)];
    let (keys, mut values): (Vec<u32>, Vec<u64>) =
        options.iter().map(|&[key, value]| (key as u32, value)).chain(ours).unzip();
    let result = compile(keys.len(), keys.as_ptr(), values.as_mut_ptr());
    reply.extend_from_slice(CStr::from_bytes_until_nul(&log).unwrap_or_default().to_bytes());
    result
}

impl Session {
    pub(super) fn load(&mut self, request: &mut Request<'_>) -> Result {
        let ([module, _, _, keep, ..], frame) = (request.arguments::<6>(), request.frame);
        self.load_image(
            module,
            frame.bytes(5),
            bytemuck::cast_slice(frame.bytes(2)),
            &mut request.reply,
        )?;
        if keep != 0 {
            kept::store(frame.bytes(5));
        }
        Ok(())
    }

    pub(super) fn load_kept(&mut self, request: &mut Request<'_>) -> Result {
        let image = kept::fetch(request.frame.value(1)).ok_or(Status::FILE_NOT_FOUND)?;
        self.load_image(request.arguments::<2>()[0], &image, &[], &mut request.reply)
    }

    fn load_image(
        &mut self,
        module: u64,
        bytes: &[u8],
        options: &[[u64; 2]],
        reply: &mut Vec<u8>,
    ) -> Result {
        image::check(bytes)?;
        let chores = &mut self.context.waits.has_chores;
        *chores = *chores || image::may_print(bytes);
        with_jit_options(options, reply, |count, keys, values| {
            cu!(self.driver, cuModuleLoadDataEx(module, bytes.as_ptr(), count, keys, values))
        })
    }

    pub(super) fn link(&mut self, request: &mut Request<'_>) -> Result {
        let (inputs, driver) = (image::link_inputs(request.frame.bytes(3))?, &self.driver);
        let complete = |link: u64| {
            for &(kind, bytes) in &inputs {
                let (data, name) = (bytes.as_ptr(), c"input".as_ptr());
                cu!(driver, cuLinkAddData_v2(link, kind, data, bytes.len(), name, 0, 0, 0))?;
            }
            let (mut cubin, mut size) = (std::ptr::null::<u8>(), 0usize);
            cu!(driver, cuLinkComplete(link, &raw mut cubin, &raw mut size))?;
            // SAFETY: the linker's output, which lasts as long as the link.
            Ok(unsafe { std::slice::from_raw_parts(cubin, size) }.to_vec())
        };
        let options = bytemuck::cast_slice(request.frame.bytes(1));
        request.reply = with_jit_options(options, &mut request.reply, |count, keys, values| {
            let mut link = 0u64;
            cu!(driver, cuLinkCreate_v2(count, keys, values, &raw mut link))?;
            let cubin = complete(link);
            cu!(driver, cuLinkDestroy(link)).and(cubin)
        })?;
        Ok(())
    }

    pub(super) fn list_kernels(&mut self, request: &mut Request<'_>) -> Result {
        let ([module], mut count) = (request.arguments(), 0u32);
        cu!(self.driver, cuModuleGetFunctionCount(&raw mut count, module))?;
        let mut functions = vec![0u64; count as usize];
        if count > 0 {
            cu!(self.driver, cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module))?;
        }
        for function in functions {
            let mut name = c"".as_ptr();
            cu!(self.driver, cuFuncGetName(&raw mut name, function))?;
            // SAFETY: the driver's string, which lasts as long as the module.
            request.reply.extend_from_slice(unsafe { CStr::from_ptr(name) }.to_bytes_with_nul());
        }
        Ok(())
    }

    pub(super) fn find_kernel(&mut self, request: &mut Request<'_>) -> Result {
        let [out, module, name] = request.arguments();
        cu!(self.driver, cuModuleGetFunction(out, module, name))?;
        let (function, mut kernel, mut params) =
            (request.frame.value::<u64>(0), Kernel::default(), Vec::new());
        cu!(self.driver, cuFuncGetAttribute(&raw mut kernel.max_threads, MAX_THREADS, function))?;
        cu!(self.driver, cuFuncGetAttribute(&raw mut kernel.max_shared, MAX_SHARED, function))?;
        for (side, key) in kernel.cluster.iter_mut().zip(CLUSTER_WIDTH..) {
            cu!(self.driver, cuFuncGetAttribute(&raw mut *side, key, function))?;
        }
        loop {
            let (mut offset, mut size) = (0u64, 0u64);
            match cu!(
                self.driver,
                cuFuncGetParamInfo(function, params.len(), &raw mut offset, &raw mut size)
            ) {
                Ok(()) => params.push([offset as u32, size as u32]),
                Err(Status::INVALID_VALUE) => break,
                Err(status) => return Err(status),
            }
        }
        request.reply.extend_from_slice(bytemuck::bytes_of(&kernel));
        request.reply.extend_from_slice(bytemuck::cast_slice(&params));
        self.context.kernels.params.insert(function, params);
        Ok(())
    }

    pub(super) fn launch(&mut self, request: &Request<'_>) -> Result {
        let [function, _, length, packed, stream, ..] = request.arguments::<7>();
        let params = self.context.kernels.unpack(function, length, packed)?;
        let config = configure(request, 1, 6, stream)?;
        if config.count > 0 {
            return cu!(self.driver, cuLaunchKernelEx(&raw const config, function, params, 0));
        }
        let Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared } = config.shape;
        cu!(
            self.driver,
            cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, params, 0)
        )
    }

    pub(super) fn cluster_occupancy(&mut self, request: &Request<'_>) -> Result {
        let [answer, function, .., largest] = request.arguments::<6>();
        let config = configure(request, 2, 4, 0)?;
        if largest == 0 {
            cu!(self.driver, cuOccupancyMaxActiveClusters(answer, function, &raw const config))
        } else {
            cu!(
                self.driver,
                cuOccupancyMaxPotentialClusterSize(answer, function, &raw const config)
            )
        }
    }

    pub(super) fn kernel_node_info(&mut self, request: &mut Request<'_>) -> Result {
        let ([node], mut kernel) = (request.arguments(), KernelNode::default());
        cu!(self.driver, cuGraphKernelNodeGetParams_v2(node, &raw mut kernel))?;
        // The host has no handle for a kernel that a library launched, and nor has the runtime.
        let is_hosts = self.handles.all(Kind::Function).any(|live| live == kernel.function);
        let params = self.context.kernels.params.get(&kernel.function).filter(|_| is_hosts);
        let (params, mut packed) = (params.ok_or(Status::INVALID_FUNCTION)?, Vec::new());
        if kernel.params == 0 && !params.is_empty() {
            return Err(Status::NOT_SUPPORTED);
        }
        for (index, &[offset, size]) in params.iter().enumerate() {
            packed.resize(offset as usize, 0);
            // SAFETY: the driver's own pointer to each of this function's arguments.
            packed.extend_from_slice(unsafe {
                let value = *(kernel.params as *const *const u8).add(index);
                std::slice::from_raw_parts(value, size as usize)
            });
        }
        let function = self.handles.name(Kind::Function, &[kernel.function], 0)[0];
        request.reply =
            [&function.to_le_bytes(), bytemuck::bytes_of(&kernel.shape), &packed].concat();
        Ok(())
    }

    /// Adds or changes a kernel node. Each of those rows ends with the same four parameters.
    pub(super) fn kernel_node(&mut self, request: &Request<'_>) -> Result {
        let (first, &[function, _, length, packed]) =
            request.frame.arguments().split_last_chunk().expect("four parameters");
        let params = self.context.kernels.unpack(function, length, packed)?;
        let kernel = KernelNode {
            function,
            shape: request.frame.value(first.len() + 1),
            params,
            unused: [0; 3],
        };
        let kernel = &raw const kernel;
        match *first {
            [node] => cu!(self.driver, cuGraphKernelNodeSetParams_v2(node, kernel)),
            [exec, node] => cu!(self.driver, cuGraphExecKernelNodeSetParams_v2(exec, node, kernel)),
            [node, graph, after, count] => {
                cu!(self.driver, cuGraphAddKernelNode_v2(node, graph, after, count, kernel))
            }
            _ => unreachable!("one of three rows"),
        }
    }
}
