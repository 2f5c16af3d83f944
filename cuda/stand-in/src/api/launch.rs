//! Launching kernels. The host makes the checks that CUDA makes at the call, and posts the rest.

use std::cell::{Cell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};

use dxpu_cuda_wire::layout::{LaunchAttribute, Shape};
use dxpu_cuda_wire::{Mode, Result, Status};

use super::lookup::caller_runtime;
use super::module::with_function;
use super::registry::function_of;
use crate::ffi::{In, Out, say, unsupported};
use crate::session::{session, state};

const INVALID_CONFIGURATION: Status = Status(9);
const MISSING_CONFIGURATION: Status = Status(52);
const OUT_OF_RESOURCES: Status = Status(701);
/// The `CUlaunchAttributeID`s whose value is the size of a cluster.
const CLUSTER: u32 = 4;
const PREFERRED_CLUSTER: u32 = 11;

/// `dim3`, which is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Dim3([u32; 3]);

/// `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Config<'a> {
    shape: Shape,
    stream: u64,
    attributes: In<'a, LaunchAttribute>,
    count: u32,
}

/// `cudaLaunchConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RuntimeConfig<'a> {
    grid: Dim3,
    block: Dim3,
    shared: u64,
    stream: u64,
    attributes: In<'a, LaunchAttribute>,
    count: u32,
}

/// A kernel's arguments: a pointer to each, or else all in one buffer that `extra` describes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Arguments<'a> {
    each: In<'a, u64>,
    extra: In<'a, u64>,
}

/// A grid, a block, shared memory and a stream.
type Configuration = (Dim3, Dim3, u64, u64);

thread_local! {
    /// The last launch's buffer, for the next to use.
    static PACKED: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    /// What `<<<…>>>` said; a launch's arguments may hold another launch. Not a `Vec`, which would
    /// be gone when exit handlers launch.
    static CONFIGURATIONS: RefCell<[Option<Configuration>; 16]> = const { RefCell::new([None; 16]) };
}

impl Arguments<'_> {
    fn pack(self, params: &[[u32; 2]], packed: &mut Vec<u8>) -> Result {
        packed.clear();
        packed.resize(
            params.iter().map(|[offset, size]| offset + size).max().unwrap_or(0) as usize,
            0,
        );
        if !self.extra.is_null() && !self.each.is_null() {
            return Err(Status::INVALID_VALUE);
        }
        if self.extra.is_null() {
            for (index, &[offset, size]) in params.iter().enumerate() {
                let bytes = In::<u8>::at(self.each.nth(index)?).slice(size as usize)?;
                packed[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            return Ok(());
        }
        // Pairs of a key and a value: 1 for the buffer, 2 for its size, and 0 to end.
        let (mut buffer, mut size) = (In::<u8>::NULL, 0);
        for index in (0..).step_by(2) {
            match self.extra.nth(index)? {
                0 => break,
                1 => buffer = In::at(self.extra.nth(index + 1)?),
                2 => size = In::<usize>::at(self.extra.nth(index + 1)?).get()?,
                _ => return Err(Status::INVALID_VALUE),
            }
        }
        let bytes = buffer.slice(size.min(packed.len()))?;
        packed[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// Fails unless the device allows these dimensions.
fn check_dimensions(shape: &Shape) -> Result {
    let device = &session()?.device;
    if device.runs_kernels == 0 {
        say(
            "the CPU executor runs no kernels: use a box with a GPU, or `dxpu run --executor cuda`",
        );
        return Err(Status::NOT_SUPPORTED);
    }
    let threads = shape.block.iter().fold(1u32, |threads, &side| threads.saturating_mul(side));
    // Attributes 1 to 7 are the limits on these, in this order.
    let mut sizes =
        [threads].into_iter().chain(shape.block).chain(shape.grid).zip(&device.attributes[1..]);
    if sizes.all(|(size, &limit)| (1..=limit as u32).contains(&size)) {
        Ok(())
    } else {
        Err(Status::INVALID_VALUE)
    }
}

/// Whether clusters of this size fill the grid. Zeros stand for no clusters.
fn tiles(cluster: [u32; 3], grid: [u32; 3]) -> bool {
    cluster.into_iter().zip(grid).all(|(side, blocks)| side == 0 || blocks.is_multiple_of(side))
}

/// Checks a launch, and hands `send` its packed arguments. If the kernel seems unfit for the shape,
/// `send` is told to wait for the driver's verdict, since CUDA gives that at once.
pub(super) fn prepare(
    function: u64,
    shape: &Shape,
    arguments: Arguments<'_>,
    send: impl FnOnce(Option<Mode>, &[u8]) -> Result,
) -> Result {
    check_dimensions(shape)?;
    let mut packed = PACKED.try_with(Cell::take).unwrap_or_default();
    let state = state()?;
    let function = state.known.functions.get(&function).ok_or(Status::INVALID_HANDLE)?;
    let fits = shape.block.iter().product::<u32>() <= function.limits.max_threads
        && shape.shared <= function.limits.max_shared
        && tiles(function.limits.cluster, shape.grid);
    arguments.pack(&function.params, &mut packed)?;
    // Only a remark, since the kernel may never follow the pointer.
    let is_pinned = |&[offset, size]: &[u32; 2]| {
        let word = packed[offset as usize..].first_chunk().filter(|_| size == 8);
        word.is_some_and(|word| state.pinned.around(u64::from_ne_bytes(*word)).is_some())
    };
    if function.params.iter().any(is_pinned) {
        let name = function.name.to_string_lossy();
        say(format!(
            "{name} was given pinned host memory, which no kernel on a pooled GPU can reach"
        ));
    }
    drop(state);
    let result = send((!fits).then_some(Mode::Wait), &packed);
    let _ = PACKED.try_with(|spare| spare.set(packed));
    result
}

/// The attributes, with the bytes that their values leave unused cleared.
fn plain(attributes: &[LaunchAttribute]) -> Result<Vec<LaunchAttribute>> {
    let clean = |given: &LaunchAttribute| {
        if !given.is_plain() {
            return unsupported(&format!("launch attribute {}", given.key));
        }
        let used = match given.key {
            1 => 28,
            CLUSTER | PREFERRED_CLUSTER => 12,
            9 => 2,
            _ => 4,
        };
        let mut clean = LaunchAttribute { padding: 0, ..*given };
        bytemuck::bytes_of_mut(&mut clean.value)[used..].fill(0);
        Ok(clean)
    };
    attributes.iter().filter(|given| given.key != 0).map(clean).collect()
}

fn launch(
    function: u64,
    shape: Shape,
    stream: u64,
    attributes: &[LaunchAttribute],
    arguments: Arguments<'_>,
) -> Result {
    prepare(function, &shape, arguments, |mode, packed| {
        if attributes.is_empty() {
            return exchange!(mode, Launch(function, &shape, packed.len(), packed, stream, 0, 0))
                .result;
        }
        // Only the driver knows what attributes allow, so the first launch of each kind waits.
        let (attributes, mut hasher) = (&plain(attributes)?[..], DefaultHasher::new());
        let grid_matters = attributes.iter().any(|given| match given.key {
            CLUSTER | PREFERRED_CLUSTER => !tiles(
                bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&given.value)[..12]),
                shape.grid,
            ),
            key => key == LaunchAttribute::COOPERATIVE.key,
        });
        let grid = shape.grid.map(|side| if grid_matters { side } else { 0 });
        (grid, shape.block, shape.shared, bytemuck::cast_slice::<_, u8>(attributes))
            .hash(&mut hasher);
        let kind = hasher.finish();
        let known = with_function(function, |function| Ok(function.accepted.contains(&kind)))?;
        let mode = mode.or((!known).then_some(Mode::Wait));
        exchange!(
            mode,
            Launch(function, &shape, packed.len(), packed, stream, attributes.len(), attributes)
        )
        .result?;
        with_function(function, |function| Ok(_ = function.accepted.insert(kind)))
    })
}

pub(super) fn runtime_shape(grid: Dim3, block: Dim3, shared: u64) -> Result<Shape> {
    let shape = Shape {
        grid: grid.0,
        block: block.0,
        shared: shared.try_into().map_err(|_| Status::INVALID_VALUE)?,
    };
    match check_dimensions(&shape) {
        Err(Status::INVALID_VALUE) if caller_runtime() == 12 => Err(INVALID_CONFIGURATION),
        result => result.map(|()| shape),
    }
}

impl<'a> RuntimeConfig<'a> {
    fn to_driver(self) -> Result<Config<'a>> {
        let Self { grid, block, shared, stream, attributes, count } = self;
        Ok(Config { shape: runtime_shape(grid, block, shared)?, stream, attributes, count })
    }
}

fn cluster_occupancy(
    answer: Out<'_, i32>,
    function: u64,
    config: Config<'_>,
    largest: bool,
) -> Result {
    let attributes = &plain(config.attributes.slice(config.count as usize)?)?[..];
    call!(ClusterOccupancy(answer, function, &config.shape, attributes.len(), attributes, largest))
}

export!(
    #[with(_ptsz)]
    fn cuLaunchKernel(
        function: u64,
        gx: u32,
        gy: u32,
        gz: u32,
        bx: u32,
        by: u32,
        bz: u32,
        shared: u32,
        stream: u64,
        each: In<'_, u64>,
        extra: In<'_, u64>,
    ) {
        let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared };
        launch(function, shape, stream, &[], Arguments { each, extra })
    }

    #[with(_ptsz)]
    fn cuLaunchCooperativeKernel(
        function: u64,
        gx: u32,
        gy: u32,
        gz: u32,
        bx: u32,
        by: u32,
        bz: u32,
        shared: u32,
        stream: u64,
        each: In<'_, u64>,
    ) {
        let shape = Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared };
        launch(
            function,
            shape,
            stream,
            &[LaunchAttribute::COOPERATIVE],
            Arguments { each, extra: In::NULL },
        )
    }

    #[with(_ptsz)]
    fn cuLaunchKernelEx(
        config: In<'_, Config<'_>>,
        function: u64,
        each: In<'_, u64>,
        extra: In<'_, u64>,
    ) {
        let Config { shape, stream, attributes, count } = config.get()?;
        launch(
            function,
            shape,
            stream,
            attributes.slice(count as usize)?,
            Arguments { each, extra },
        )
    }

    #[with(_ptsz)]
    fn cudaLaunchKernel(
        stub: u64,
        grid: Dim3,
        block: Dim3,
        each: In<'_, u64>,
        shared: u64,
        stream: u64,
    ) {
        let shape = runtime_shape(grid, block, shared)?;
        launch(function_of(stub)?, shape, stream, &[], Arguments { each, extra: In::NULL })
    }

    /// What `<<<…>>>` calls in CUDA 13.
    #[with(_ptsz)]
    fn __cudaLaunchKernel(
        stub: u64,
        grid: Dim3,
        block: Dim3,
        each: In<'_, u64>,
        shared: u64,
        stream: u64,
    ) {
        cudaLaunchKernel(stub, grid, block, each, shared, stream)
    }

    #[with(_ptsz)]
    fn cudaLaunchCooperativeKernel(
        stub: u64,
        grid: Dim3,
        block: Dim3,
        each: In<'_, u64>,
        shared: u64,
        stream: u64,
    ) {
        let (shape, arguments) =
            (runtime_shape(grid, block, shared)?, Arguments { each, extra: In::NULL });
        launch(function_of(stub)?, shape, stream, &[LaunchAttribute::COOPERATIVE], arguments)
    }

    #[with(_ptsz)]
    fn cudaLaunchKernelExC(config: In<'_, RuntimeConfig<'_>>, stub: u64, each: In<'_, u64>) {
        cuLaunchKernelEx((&config.get()?.to_driver()?).into(), function_of(stub)?, each, In::NULL)
    }

    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared: u64, stream: u64) {
        CONFIGURATIONS.with_borrow_mut(|all| {
            let free = all.iter_mut().find(|slot| slot.is_none()).ok_or(OUT_OF_RESOURCES)?;
            *free = Some((grid, block, shared, stream));
            Ok(())
        })
    }

    fn __cudaPopCallConfiguration(
        grid: Out<'_, Dim3>,
        block: Out<'_, Dim3>,
        shared: Out<'_, u64>,
        stream: Out<'_, u64>,
    ) {
        let last =
            CONFIGURATIONS.with_borrow_mut(|all| all.iter_mut().rev().find_map(Option::take));
        let last = last.ok_or(MISSING_CONFIGURATION)?;
        grid.set(last.0).and(block.set(last.1)).and(shared.set(last.2)).and(stream.set(last.3))
    }

    fn cuOccupancyMaxActiveClusters(
        clusters: Out<'_, i32>,
        function: u64,
        config: In<'_, Config<'_>>,
    ) {
        cluster_occupancy(clusters, function, config.get()?, false)
    }

    fn cuOccupancyMaxPotentialClusterSize(
        size: Out<'_, i32>,
        function: u64,
        config: In<'_, Config<'_>>,
    ) {
        cluster_occupancy(size, function, config.get()?, true)
    }

    fn cudaOccupancyMaxActiveClusters(
        clusters: Out<'_, i32>,
        stub: u64,
        config: In<'_, RuntimeConfig<'_>>,
    ) {
        cluster_occupancy(clusters, function_of(stub)?, config.get()?.to_driver()?, false)
    }

    fn cudaOccupancyMaxPotentialClusterSize(
        size: Out<'_, i32>,
        stub: u64,
        config: In<'_, RuntimeConfig<'_>>,
    ) {
        cluster_occupancy(size, function_of(stub)?, config.get()?.to_driver()?, true)
    }
);
