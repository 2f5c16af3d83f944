//! The options of the driver's compiler and linker, and the linker itself.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::time::Instant;

use dxpu_cuda_wire::layout::is_plain_jit_option;
use dxpu_cuda_wire::{Result, Status, image};

use crate::ffi::{In, Out, Text, Word, lock, say, unsupported};
use crate::session::{Reply, state};

/// `CUjit_option`s that the host fills in. Each log's size is the option after it.
const WALL_TIME: u32 = 2;
const INFO_LOG: u32 = 3;
const ERROR_LOG: u32 = 5;

/// A caller's `CUjit_option`s.
pub(super) struct Options {
    /// Those that go to the box, each with its value.
    pub(super) plain: Vec<[u64; 2]>,
    keys: Vec<u32>,
    /// The address of the caller's values, some of which are results.
    values: u64,
}

impl Options {
    pub(super) fn read(count: u32, keys: In<'_, u32>, values: Out<'_, u64>) -> Result<Self> {
        let keys = keys.slice(count as usize)?.to_vec();
        let mut plain = Vec::new();
        for (index, &key) in keys.iter().enumerate() {
            let value = In::<u64>::at(values.word()).nth(index)?;
            if is_plain_jit_option(key.into()) {
                plain.push([key.into(), value & 0xffff_ffff]);
            } else if !(WALL_TIME..=ERROR_LOG + 1).contains(&key) {
                return unsupported(&format!("JIT option {key}"));
            }
        }
        Ok(Self { plain, keys, values: values.word() })
    }

    fn slot(&self, key: u32) -> Option<Out<'_, u64>> {
        let index = self.keys.iter().position(|&given| given == key)?;
        Some(Out::at(self.values + 8 * index as u64))
    }

    /// Fills in the results of `work`, whose reply on failure is the log.
    pub(super) fn report(&self, work: impl FnOnce() -> Reply) -> Result<Vec<u8>> {
        let (start, reply) = (Instant::now(), work());
        if let Some(time) = self.slot(WALL_TIME) {
            time.set((start.elapsed().as_secs_f32() * 1e3).to_bits().into())?;
        }
        let log = if reply.result.is_err() { &reply.bytes[..] } else { &[] };
        for (key, text) in [(INFO_LOG, &[][..]), (ERROR_LOG, log)] {
            if let Some((buffer, size)) = self.slot(key).zip(self.slot(key + 1)) {
                let room = size.get()? as u32 as usize;
                let _ = Out::at(buffer.get()?).set_text(text, room);
                size.set(text.len().min(room) as u64)?;
            }
        }
        if !log.is_empty() && self.slot(ERROR_LOG).is_none() {
            say(format!("the box's compiler says: {}", String::from_utf8_lossy(log).trim_end()));
        }
        reply.into_result()
    }
}

/// A link's inputs wait on the host, and cross together when it is completed.
struct Link {
    options: Options,
    inputs: Vec<u8>,
    cubin: Vec<u8>,
}

static LINKS: Mutex<BTreeMap<u64, Link>> = Mutex::new(BTreeMap::new());

fn add(link: u64, kind: u32, bytes: &[u8], options: u32) -> Result {
    if options != 0 {
        return unsupported("a JIT option for one input of a link");
    }
    let mut links = lock(&LINKS);
    let link = links.get_mut(&link).ok_or(Status::INVALID_HANDLE)?;
    image::add_link_input(&mut link.inputs, kind, bytes);
    Ok(())
}

pub(super) fn read_file(path: Text<'_>) -> Result<Vec<u8>> {
    std::fs::read(OsStr::from_bytes(path.text()?.to_bytes())).map_err(|_| Status::FILE_NOT_FOUND)
}

export!(
    #[also(cuLinkCreate)]
    fn cuLinkCreate_v2(count: u32, keys: In<'_, u32>, values: Out<'_, u64>, out: Out<'_, u64>) {
        let (options, handle) = (Options::read(count, keys, values)?, state()?.handles.fresh());
        out.set(handle)?;
        lock(&LINKS).insert(handle, Link { options, inputs: Vec::new(), cubin: Vec::new() });
        Ok(())
    }

    #[also(cuLinkAddData)]
    fn cuLinkAddData_v2(
        link: u64,
        kind: u32,
        data: In<'_, u8>,
        size: usize,
        _name: u64,
        options: u32,
    ) {
        add(link, kind, data.slice(size)?, options)
    }

    #[also(cuLinkAddFile)]
    fn cuLinkAddFile_v2(link: u64, kind: u32, path: Text<'_>, options: u32) {
        add(link, kind, &read_file(path)?, options)
    }

    fn cuLinkComplete(link: u64, cubin: Out<'_, *const u8>, size: Out<'_, usize>) {
        let mut links = lock(&LINKS);
        let link = links.get_mut(&link).ok_or(Status::INVALID_HANDLE)?;
        let (options, inputs) = (&link.options.plain[..], &link.inputs[..]);
        link.cubin = link
            .options
            .report(|| exchange!(None, Link(options.len(), options, inputs.len(), inputs)))?;
        size.offer(link.cubin.len());
        cubin.set(link.cubin.as_ptr())
    }

    fn cuLinkDestroy(link: u64) {
        lock(&LINKS).remove(&link).map(drop).ok_or(Status::INVALID_HANDLE)
    }
);
