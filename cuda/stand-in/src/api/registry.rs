//! The kernels and variables that nvcc's start-up code registers with the runtime.
//!
//! Registering only takes notes. A fat binary goes to the box when something in it is first used,
//! since a large library has hundreds and a program uses few.

use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::{LazyLock, Mutex};

use dxpu_cuda_wire::{Result, Status};

use super::module::*;
use crate::ffi::{In, Out, Text, Word, lock, unsupported, value};
use crate::session::{existing, state};

const INVALID_SYMBOL: Status = Status(13);

/// What a fat binary's handle points to. nvcc's code reads its first word.
#[repr(C)]
struct FatBinary {
    image: u64,
    /// The host addresses that stand for its kernels and variables.
    symbols: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Symbol {
    binary: u64,
    image: u64,
    name: u64,
}

static SYMBOLS: LazyLock<Mutex<HashMap<u64, Symbol>>> = LazyLock::new(Mutex::default);
/// Held while loading, so that no binary is loaded twice, with two sets of variables.
static LOADING: Mutex<()> = Mutex::new(());

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(image: u64) -> Box<FatBinary> {
    Box::new(FatBinary { image, symbols: Vec::new() })
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_binary: u64) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(binary: &mut FatBinary, host: u64, _: u64, name: u64) {
    binary.symbols.push(host);
    let symbol = Symbol { binary: (&*binary).word(), image: binary.image, name };
    // A template's stub is registered by every file that has it; any of them will do.
    lock(&SYMBOLS).entry(host).or_insert(symbol);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar(binary: &mut FatBinary, host: u64, device: u64, name: u64) {
    __cudaRegisterFunction(binary, host, device, name);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterManagedVar() {}

/// Called before the host first touches a `__managed__` variable.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule() -> bool {
    unsupported::<()>("a __managed__ variable").is_ok()
}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(binary: Box<FatBinary>) {
    let handle = (&*binary).word();
    let mut symbols = lock(&SYMBOLS);
    let ours = |host: &&u64| symbols.get(host).is_some_and(|symbol| symbol.binary == handle);
    let ours: Vec<u64> = binary.symbols.iter().filter(ours).copied().collect();
    ours.iter().for_each(|host| _ = symbols.remove(host));
    drop(symbols);
    let Some(session) = existing() else { return };
    let module = session.state().known.registered.remove(&handle);
    if let Some(module) = module {
        let mut state = session.state();
        ours.iter().for_each(|host| _ = state.known.registered.remove(host));
        drop(state);
        let _ = cuModuleUnload(module);
    }
}

/// The module that holds what a host address stands for, and its name there.
fn find(host: u64) -> Option<Result<(u64, Text<'static>)>> {
    let Symbol { binary, image, name } = *lock(&SYMBOLS).get(&host)?;
    let load = || {
        let _loading = lock(&LOADING);
        let loaded = state()?.known.registered.get(&binary).copied();
        let module =
            loaded.map_or_else(|| value(|out| cuModuleLoadData(out, In::at(image))), Ok)?;
        state()?.known.registered.insert(binary, module);
        Ok((module, Text::at(name)))
    };
    Some(load())
}

/// The function that a kernel's host stub stands for. The runtime also takes a function itself.
pub(super) fn function_of(stub: u64) -> Result<u64> {
    let known = {
        let known = &state()?.known;
        known
            .registered
            .get(&stub)
            .copied()
            .or_else(|| known.functions.contains_key(&stub).then_some(stub))
    };
    if let Some(function) = known {
        return Ok(function);
    }
    let (module, name) = find(stub).ok_or(Status::INVALID_FUNCTION)??;
    let function = value(|out| cuModuleGetFunction(out, module, name)).map_err(|status| {
        if status == Status::NOT_FOUND { Status::INVALID_FUNCTION } else { status }
    })?;
    state()?.known.registered.insert(stub, function);
    Ok(function)
}

/// The address and size of the device variable that a host variable stands for.
pub(super) fn variable(symbol: u64) -> Result<[u64; 2]> {
    let ((module, name), [mut address, mut size]) = (find(symbol).ok_or(INVALID_SYMBOL)??, [0; 2]);
    cuModuleGetGlobal_v2((&mut address).into(), (&mut size).into(), module, name).map_err(
        |status| match status {
            Status::INVALID_VALUE | Status::NOT_FOUND => INVALID_SYMBOL,
            status => status,
        },
    )?;
    Ok([address, size])
}

/// `cudaFuncAttributes`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Attributes {
    sizes: [u64; 3],
    numbers: [i32; 13],
    reserved: [i32; 16],
}

export!(
    /// nvcc's code keeps the answer for ever, so it must outlast a reset: it is the stub itself.
    fn __cudaGetKernel(out: Out<'_, u64>, stub: u64) {
        out.set(stub)
    }

    #[also(cudaGetKernel)]
    fn cudaGetFuncBySymbol(out: Out<'_, u64>, stub: u64) {
        out.set(function_of(stub)?)
    }

    fn cudaGetSymbolAddress(out: Out<'_, u64>, symbol: u64) {
        out.set(variable(symbol)?[0])
    }

    fn cudaGetSymbolSize(out: Out<'_, u64>, symbol: u64) {
        out.set(variable(symbol)?[1])
    }

    fn cudaFuncGetAttributes(out: Out<'_, Attributes>, stub: u64) {
        let (function, mut all) = (function_of(stub)?, Attributes::default());
        // Each field's `CUfunction_attribute`.
        for (size, key) in all.sizes.iter_mut().zip(1..) {
            *size = value(|out| cuFuncGetAttribute(out, key, function))? as u64;
        }
        for (number, key) in
            all.numbers.iter_mut().zip([0, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 14])
        {
            cuFuncGetAttribute(number.into(), key, function)?;
        }
        out.set(all)
    }

    fn cudaFuncSetAttribute(stub: u64, key: u32, value: u32) {
        cuFuncSetAttribute(function_of(stub)?, key, value)
    }

    fn cudaKernelSetAttributeForDevice(stub: u64, key: u32, value: u32, ordinal: i32) {
        cuKernelSetAttribute(key, value, function_of(stub)?, ordinal)
    }

    fn cudaFuncSetCacheConfig(stub: u64, config: u32) {
        cuFuncSetCacheConfig(function_of(stub)?, config)
    }

    fn cudaFuncGetName(out: Out<'_, *const c_char>, stub: u64) {
        cuFuncGetName(out, function_of(stub)?)
    }

    fn cudaFuncGetParamInfo(stub: u64, index: usize, offset: Out<'_, u64>, size: Out<'_, u64>) {
        cuFuncGetParamInfo(function_of(stub)?, index, offset, size)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out<'_, i32>,
        stub: u64,
        threads: i32,
        shared: u64,
        flags: u32,
    ) {
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            blocks,
            function_of(stub)?,
            threads,
            shared,
            flags,
        )
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Out<'_, i32>,
        stub: u64,
        threads: i32,
        shared: u64,
    ) {
        cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function_of(stub)?, threads, shared)
    }

    fn cudaOccupancyAvailableDynamicSMemPerBlock(
        shared: Out<'_, u64>,
        stub: u64,
        blocks: i32,
        threads: i32,
    ) {
        cuOccupancyAvailableDynamicSMemPerBlock(shared, function_of(stub)?, blocks, threads)
    }
);
