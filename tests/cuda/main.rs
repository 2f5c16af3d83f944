//! `dxpu run`: C programs on the stand-in libraries, with the CPU executor or a fake driver and
//! fake maths libraries in the box.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod maths;
mod programs;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

/// Each file to build: its name, its source and its flags. `link/` has the libraries that the
/// programs are linked against, which nothing can find at run time.
fn recipes() -> Vec<(String, &'static str, String)> {
    let stub = |name: &str, header, part: &str, versioned: bool| {
        let versions = if versioned { " -Wl,--default-symver" } else { "" };
        let flags = format!("-shared -fPIC -DSTUB -D{part} -Wl,-soname,{name}{versions}");
        (format!("link/{name}"), header, flags)
    };
    let linked = |major: u32, more: &str| {
        format!("-Wextra -DMAJOR={major} -Llink -l:libcudart.so.{major} -l:libcuda.so.1{more}")
    };
    let library = || "-shared -fPIC".to_owned();
    vec![
        stub("libcuda.so.1", "api.h", "DRIVER", false),
        stub("libcudart.so.11", "api.h", "RUNTIME", true),
        stub("libcudart.so.12", "api.h", "RUNTIME", true),
        stub("libcudart.so.13", "api.h", "RUNTIME", true),
        stub("libcublas.so.13", "maths.h", "BLAS", true),
        stub("libcudnn.so.9", "maths.h", "DNN", true),
        stub("libnvidia-ml.so.1", "maths.h", "NVML", false),
        ("memory11".into(), "memory.c", linked(11, " -Wl,-rpath,link")),
        ("memory12".into(), "memory.c", linked(12, "")),
        ("memory".into(), "memory.c", linked(13, " -O1")),
        ("streams".into(), "streams.c", linked(13, "")),
        ("kernels".into(), "kernels.c", linked(13, "")),
        (
            "maths".into(),
            "maths.c",
            linked(13, " -l:libcublas.so.13 -l:libcudnn.so.9 -l:libnvidia-ml.so.1"),
        ),
        ("box/libcuda.so.1".into(), "fake_driver.c", library()),
        ("box/libcublas.so.13".into(), "fake_maths.c", library()),
        ("box/libcublasLt.so.13".into(), "fake_maths.c", library()),
        ("box/libcudnn.so.9".into(), "fake_maths.c", library()),
        ("box/libnvidia-ml.so.1".into(), "fake_maths.c", library()),
    ]
}

/// The folder of the programs and the fakes.
fn built() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda");
        for (output, source, flags) in recipes() {
            std::fs::create_dir_all(folder.join(&output).parent().unwrap()).unwrap();
            // Renamed into place, since another test process may be running the last build.
            let new = format!("{output}.{}", std::process::id());
            let mut cc = Command::new("cc");
            cc.current_dir(&folder).arg("-xc").arg(common::repository("tests/cuda").join(source));
            cc.args(["-o", &new, "-std=gnu17", "-Wall", "-Werror", "-pthread"]);
            common::succeeds(cc.args(flags.split(' ')));
            std::fs::rename(folder.join(new), folder.join(output)).unwrap();
        }
        folder
    })
}

/// Points a `dxpu run` at the programs, with these further arguments, split at spaces.
fn among_programs(mut command: Command, arguments: &str) -> Command {
    command.arg("run").args(arguments.split(' ')).current_dir(built());
    command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// `dxpu run` on a private pool, whose box has the fakes.
fn run(arguments: &str) -> Command {
    let mut command = among_programs(common::dxpu(&[]), arguments);
    command.env("DXPU_CUDA_LIBRARY_PATH", built().join("box"));
    command
}

/// What a run that must succeed says on standard error.
#[track_caller]
fn remarks(command: &mut Command) -> String {
    common::fails(0, command)
}

/// The statistics of a run that must succeed.
#[track_caller]
fn stats(command: &mut Command) -> Value {
    serde_json::from_str(remarks(command).lines().last().unwrap()).unwrap()
}

/// How many times the calls whose names start so waited for the box.
fn waits(stats: &Value, call: &str) -> u64 {
    let named = |wait: &&Value| wait["call"].as_str().unwrap().starts_with(call);
    let waits = stats["waits"].as_array().unwrap().iter().filter(named);
    waits.map(|wait| wait["count"].as_u64().unwrap()).sum()
}
