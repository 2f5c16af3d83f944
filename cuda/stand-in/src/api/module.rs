//! Modules and libraries. With one context, a library is a module and a kernel is a function.

use std::ffi::{CStr, c_char};

use dxpu_cuda_wire::layout::Kernel;
use dxpu_cuda_wire::{Kind, Result, Status, image};

use super::device::{attribute, device};
use super::jit::{Options, read_file};
use crate::ffi::{In, Out, Text, Word, value};
use crate::session::state::{Function, Owner};
use crate::session::{Reply, local, state};

/// Images from this size up are kept in the box, and offered by their hash first.
const KEEP_FROM: usize = 256 << 10;
/// Starts the runtime's wrapper around a fat binary. Its address is 8 bytes on.
const WRAPPER: [u8; 4] = 0x4662_43b1u32.to_le_bytes();

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MAX_SHARED: u32 = 8;
/// The first and last `CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_…`.
const CLUSTER_WIDTH: u32 = 11;
const CLUSTER_DEPTH: u32 = 13;

/// All the bytes of the image that starts here.
fn whole<'a>(start: In<'a, u8>) -> Result<&'a [u8]> {
    let wrapped = (0..4).all(|at| start.nth(at) == Ok(WRAPPER[at]));
    let start = if wrapped { In::at(In::<u64>::at(start.word()).nth(1)?) } else { start };
    let read = |offset: u64, size: usize| {
        (0..size)
            .rev()
            .try_fold(0, |value, at| Ok(value << 8 | u64::from(start.nth(offset as usize + at)?)))
    };
    match image::binary_length(read)? {
        Some(length) => start.slice(length),
        None => Ok(Text::at(start.word()).text()?.to_bytes_with_nul()),
    }
}

fn load(out: Out<'_, u64>, image: &[u8], options: &[[u64; 2]]) -> Reply {
    let keep = image.len() >= KEEP_FROM && options.is_empty();
    if keep && call!(LoadKept(out, blake3::hash(image).as_bytes())).is_ok() {
        return Ok(()).into();
    }
    exchange!(None, Load(out, options.len(), options, keep, image.len(), image))
}

/// A file's image, which is known to lie within it.
fn read_image(path: Text<'_>) -> Result<Vec<u8>> {
    let mut bytes = read_file(path)?;
    bytes.push(0);
    let is_whole = image::check(&bytes).is_ok() && !bytes.starts_with(&WRAPPER);
    if is_whole { Ok(bytes) } else { Err(Status::INVALID_IMAGE) }
}

pub(super) fn with_function<T>(
    function: u64,
    look: impl FnOnce(&mut Function) -> Result<T>,
) -> Result<T> {
    let mut state = state()?;
    look(state.known.functions.get_mut(&function).ok_or(Status::INVALID_HANDLE)?)
}

export!(
    fn cuModuleLoadDataEx(
        out: Out<'_, u64>,
        image: In<'_, u8>,
        count: u32,
        keys: In<'_, u32>,
        values: Out<'_, u64>,
    ) {
        let (options, image) = (Options::read(count, keys, values)?, whole(image)?);
        options.report(|| load(out, image, &options.plain)).map(drop)
    }

    #[also(cuModuleLoadFatBinary)]
    fn cuModuleLoadData(out: Out<'_, u64>, image: In<'_, u8>) {
        cuModuleLoadDataEx(out, image, 0, In::NULL, Out::NULL)
    }

    /// A library's own options are hints, or concern unified function tables.
    #[also(cudaLibraryLoadData)]
    fn cuLibraryLoadData(
        out: Out<'_, u64>,
        image: In<'_, u8>,
        keys: In<'_, u32>,
        values: Out<'_, u64>,
        count: u32,
    ) {
        cuModuleLoadDataEx(out, image, count, keys, values)?;
        state()?.known.libraries.insert(out.get()?);
        Ok(())
    }

    #[also(cudaLibraryLoadFromFile)]
    fn cuLibraryLoadFromFile(
        out: Out<'_, u64>,
        path: Text<'_>,
        keys: In<'_, u32>,
        values: Out<'_, u64>,
        count: u32,
    ) {
        cuLibraryLoadData(out, In::at(read_image(path)?.as_ptr() as u64), keys, values, count)
    }

    fn cuModuleLoad(out: Out<'_, u64>, path: Text<'_>) {
        cuModuleLoadData(out, In::at(read_image(path)?.as_ptr() as u64))
    }

    #[also(cuLibraryUnload, cudaLibraryUnload)]
    fn cuModuleUnload(module: u64) {
        call!(cuModuleUnload(module))?;
        let known = &mut state()?.known;
        known.libraries.remove(&module);
        known.device.remove_all(|owner| *owner == Owner::Module(module));
        for (_, function) in known.functions_by_name.extract_if(|(owner, _), _| *owner == module) {
            known.functions.remove(&function);
        }
        Ok(())
    }

    /// `CU_MODULE_LAZY_LOADING`.
    fn cuModuleGetLoadingMode(mode: Out<'_, u32>) {
        mode.set(2)
    }

    #[also(cuLibraryGetKernel, cudaLibraryGetKernel)]
    fn cuModuleGetFunction(out: Out<'_, u64>, module: u64, name: Text<'_>) {
        let (key, mut function) = ((module, name.text()?.to_owned()), 0u64);
        if let Some(&known) = local()?.state().known.functions_by_name.get(&key) {
            return out.set(known);
        }
        let reply = ask!(FindKernel(&mut function, module, name))?;
        let (limits, params) =
            reply.split_at_checked(size_of::<Kernel>()).ok_or(Status::UNKNOWN)?;
        let params: Vec<[u32; 2]> =
            params.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect();
        if params.iter().any(|&[offset, size]| u64::from(offset) + u64::from(size) > 1 << 16) {
            return Err(Status::UNKNOWN);
        }
        let (limits, name) = (bytemuck::pod_read_unaligned(limits), key.1.clone());
        let known = &mut state()?.known;
        known
            .functions
            .insert(function, Function { limits, params, name, accepted: Default::default() });
        out.set(*known.functions_by_name.entry(key).or_insert(function))
    }

    #[also(cuLibraryGetKernelCount, cudaLibraryGetKernelCount)]
    fn cuModuleGetFunctionCount(count: Out<'_, u32>, module: u64) {
        count.set(ask!(ListKernels(module))?.iter().filter(|&&byte| byte == 0).count() as u32)
    }

    #[also(cuLibraryEnumerateKernels, cudaLibraryEnumerateKernels)]
    fn cuModuleEnumerateFunctions(out: Out<'_, u64>, room: u32, module: u64) {
        let names = ask!(ListKernels(module))?;
        let find = |name: &[u8]| {
            let name = CStr::from_bytes_with_nul(name).map_err(|_| Status::UNKNOWN)?;
            value(|out| cuModuleGetFunction(out, module, Text::at(name.word())))
        };
        let names = names.split_inclusive(|&byte| byte == 0).take(room as usize);
        out.set_all(&names.map(find).collect::<Result<Vec<u64>>>()?)
    }

    #[also(cuLibraryGetGlobal, cudaLibraryGetGlobal)]
    fn cuModuleGetGlobal_v2(
        address: Out<'_, u64>,
        size: Out<'_, u64>,
        module: u64,
        name: Text<'_>,
    ) {
        let [mut start, mut length] = [0u64; 2];
        call!(cuModuleGetGlobal_v2(&mut start, &mut length, module, name))?;
        state()?.known.device.insert(start, length, Owner::Module(module));
        address.offer(start);
        size.offer(length);
        Ok(())
    }

    /// `CU_FUNCTION_LOADING_STATE_LOADED`: finding a function loads it.
    fn cuFuncIsLoaded(loaded: Out<'_, u32>, function: u64) {
        with_function(function, |_| loaded.set(1))
    }

    fn cuFuncLoad(function: u64) {
        with_function(function, |_| Ok(()))
    }

    fn cuLibraryGetModule(out: Out<'_, u64>, library: u64) {
        state()?.handles.get(library, Kind::Module).and_then(|_| out.set(library))
    }

    fn cuKernelGetFunction(out: Out<'_, u64>, kernel: u64) {
        with_function(kernel, |_| out.set(kernel))
    }

    #[also(cuKernelGetLibrary)]
    fn cuFuncGetModule(out: Out<'_, u64>, function: u64) {
        with_function(function, |_| Ok(()))?;
        out.set(state()?.handles.owner(function))
    }

    #[also(cuKernelGetName)]
    fn cuFuncGetName(out: Out<'_, *const c_char>, function: u64) {
        with_function(function, |function| out.set(function.name.as_ptr()))
    }

    #[also(cuKernelGetParamInfo)]
    fn cuFuncGetParamInfo(function: u64, index: usize, offset: Out<'_, u64>, size: Out<'_, u64>) {
        let found = with_function(function, |function| {
            function.params.get(index).copied().ok_or(Status::INVALID_VALUE)
        })?;
        size.offer(found[1].into());
        offset.set(found[0].into())
    }

    fn cuFuncGetAttribute(out: Out<'_, i32>, key: u32, function: u64) {
        call!(cuFuncGetAttribute(out, key, function))
    }

    fn cuKernelGetAttribute(out: Out<'_, i32>, key: u32, kernel: u64, ordinal: i32) {
        device(ordinal).and_then(|_| cuFuncGetAttribute(out, key, kernel))
    }

    fn cuFuncSetAttribute(function: u64, key: u32, value: u32) {
        call!(cuFuncSetAttribute(function, key, value))?;
        with_function(function, |function| {
            match key {
                MAX_SHARED => function.limits.max_shared = value,
                CLUSTER_WIDTH..=CLUSTER_DEPTH => {
                    function.limits.cluster[(key - CLUSTER_WIDTH) as usize] = value;
                }
                _ => {}
            }
            Ok(())
        })
    }

    fn cuKernelSetAttribute(key: u32, value: u32, kernel: u64, ordinal: i32) {
        device(ordinal).and_then(|_| cuFuncSetAttribute(kernel, key, value))
    }

    #[also(cuKernelSetCacheConfig)]
    fn cuFuncSetCacheConfig(function: u64, config: u32) {
        call!(cuFuncSetCacheConfig(function, config))
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out<'_, i32>,
        function: u64,
        threads: i32,
        shared: u64,
        flags: u32,
    ) {
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            blocks, function, threads, shared, flags
        ))
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Out<'_, i32>,
        function: u64,
        threads: i32,
        shared: u64,
    ) {
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, 0)
    }

    fn cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Out<'_, i32>,
        threads: Out<'_, i32>,
        function: u64,
        shared_for: Option<extern "C" fn(i32) -> u64>,
        shared: u64,
        limit: i32,
        flags: u32,
    ) {
        let Some(shared_for) = shared_for else {
            return call!(cuOccupancyMaxPotentialBlockSizeWithFlags(
                grid, threads, function, 0, shared, limit, flags
            ));
        };
        let most = with_function(function, |function| Ok(function.limits.max_threads as i32))?;
        let most = if limit > 0 { most.min(limit) } else { most };
        let (warp, processors) = (attribute(device(0)?, 10)?, attribute(device(0)?, 16)?);
        // The most threads on a multiprocessor, and of those sizes the largest.
        let mut best = (0, 0, 0);
        for size in (1..=most).filter(|&size| size == most || size % warp == 0) {
            let blocks = value(|blocks| {
                let shared = shared_for(size);
                cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
                    blocks, function, size, shared, flags,
                )
            })?;
            if blocks > 0 {
                best = best.max((blocks * size, size, blocks));
            }
        }
        grid.set(best.2 * processors).and(threads.set(best.1))
    }

    fn cuOccupancyMaxPotentialBlockSize(
        grid: Out<'_, i32>,
        threads: Out<'_, i32>,
        function: u64,
        shared_for: Option<extern "C" fn(i32) -> u64>,
        shared: u64,
        limit: i32,
    ) {
        cuOccupancyMaxPotentialBlockSizeWithFlags(
            grid, threads, function, shared_for, shared, limit, 0,
        )
    }

    fn cuOccupancyAvailableDynamicSMemPerBlock(
        shared: Out<'_, u64>,
        function: u64,
        blocks: i32,
        threads: i32,
    ) {
        call!(cuOccupancyAvailableDynamicSMemPerBlock(shared, function, blocks, threads))
    }

    fn cuTensorMapEncodeTiled(
        map: Out<'_, u8>,
        element: u32,
        rank: u32,
        address: u64,
        size: In<'_, u64>,
        strides: In<'_, u64>,
        tile: In<'_, u32>,
        steps: In<'_, u32>,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) {
        call!(cuTensorMapEncodeTiled(
            map, element, rank, address, size, strides, tile, steps, interleave, swizzle,
            promotion, fill
        ))
    }
);
