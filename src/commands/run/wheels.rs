//! The cuBLAS and cuDNN that pip installed for a Python program. The program will not use them, but
//! a private box can, and any other box should have the same versions.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

/// How long Python may take to start.
const PATIENCE: Duration = Duration::from_secs(10);
/// Ends with a zero each folder, and anything that a site hook printed before them.
const LIST_PATH: &str = r"import sys; print('', *sys.path, '', sep='\0')";

#[derive(Debug, Default, PartialEq)]
pub(super) struct Wheels {
    pub(super) folders: Vec<PathBuf>,
    /// Of cuBLAS, cuBLASLt and cuDNN, as they report them; 0 where there is none.
    pub(super) versions: [u64; 3],
}

/// `program` if it is Python, or the one that its `#!` line names, or else the one on PATH.
fn interpreter(program: &Path) -> PathBuf {
    let is_python =
        |path: &Path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"));
    let of_script = || {
        let file = if program.as_os_str().as_bytes().contains(&b'/') {
            Some(program.to_owned()).filter(|file| file.is_file())
        } else {
            let path = env::var_os("PATH")?;
            env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
        };
        let mut start = Vec::new();
        File::open(file?).ok()?.take(256).read_to_end(&mut start).ok()?;
        let mut words = start.strip_prefix(b"#!")?.trim_ascii().split(u8::is_ascii_whitespace);
        Some(PathBuf::from(OsStr::from_bytes(words.next()?))).filter(|path| is_python(path))
    };
    // Not a script such as `python_job.sh`, which must run only once.
    let version =
        program.file_name().and_then(OsStr::to_str).and_then(|name| name.strip_prefix("python"));
    if version.is_some_and(|version| version.chars().all(|c| "0123456789.t".contains(c))) {
        return program.to_owned();
    }
    of_script().unwrap_or_else(|| "python3".into())
}

/// Where this Python looks for packages. Only it knows: that depends on its build, its virtual
/// environment, the user's own packages and PYTHONPATH.
fn search_path(python: &Path) -> Option<Vec<PathBuf>> {
    let mut command = Command::new(python);
    command.args(["-c", LIST_PATH]).stdin(Stdio::null()).stderr(Stdio::null());
    let mut child = command.stdout(Stdio::piped()).spawn().ok()?;
    let (mut output, (send, receive)) = (child.stdout.take()?, mpsc::channel());
    thread::spawn(move || {
        let mut list = Vec::new();
        let _ = send.send(output.read_to_end(&mut list).map(|_| list));
    });
    let list = receive.recv_timeout(PATIENCE);
    let _ = (child.kill(), child.wait());
    let list = list.ok()?.ok()?;
    let folders = list.split(|&byte| byte == 0).map(|name| PathBuf::from(OsStr::from_bytes(name)));
    Some(folders.filter(|folder| folder.is_absolute()).collect())
}

/// The version of the first of `packages` that is installed in `folders`, or 0.
fn version(folders: &[PathBuf], packages: [&str; 2]) -> u64 {
    let in_folder = |folder: &PathBuf, package: &str| {
        fs::read_dir(folder).ok()?.flatten().find_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let dotted =
                name.strip_prefix(package)?.strip_prefix('-')?.strip_suffix(".dist-info")?;
            let mut parts = dotted.split('.').chain(["0"; 2]).take(3);
            parts.try_fold(0, |sum, part| Some(sum * 100 + u64::from(part.parse::<u16>().ok()?)))
        })
    };
    let installed = |package| folders.iter().find_map(|folder| in_folder(folder, package));
    packages.into_iter().find_map(installed).unwrap_or(0)
}

impl Wheels {
    /// Those of the Python that `program` is, or is likely to start.
    pub(super) fn beside(program: &OsStr) -> Self {
        Self::among(&search_path(&interpreter(program.as_ref())).unwrap_or_default())
    }

    fn among(search_path: &[PathBuf]) -> Self {
        let folders = search_path.iter().flat_map(|packages| {
            ["cu13", "cublas", "cudnn"].map(|name| packages.join("nvidia").join(name).join("lib"))
        });
        let blas = version(search_path, ["nvidia_cublas", "nvidia_cublas_cu12"]);
        let dnn = version(search_path, ["nvidia_cudnn_cu13", "nvidia_cudnn_cu12"]);
        Self {
            folders: folders.filter(|folder| folder.is_dir()).collect(),
            versions: [blas, blas, dnn],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_that_python_would_import_counts() {
        let root = tempfile::tempdir().unwrap();
        for folder in [
            "user/nvidia/cudnn/lib",
            "user/nvidia_cudnn_cu13-9.19.0.56.dist-info",
            "user/nvidia_cublas_cu12-12.8.4.1.dist-info",
            "system/nvidia/cu13/lib",
            "system/nvidia_cublas-13.1.0.3.dist-info",
            "system/nvidia_cudnn_cu13-9.13.0.50.dist-info",
        ] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        let under_root = |name| root.path().join(name);
        let expected = Wheels {
            folders: ["user/nvidia/cudnn/lib", "system/nvidia/cu13/lib"].map(under_root).into(),
            versions: [130100, 130100, 91900],
        };
        assert_eq!(Wheels::among(&["absent", "user", "system"].map(under_root)), expected);
    }

    #[test]
    fn only_python_itself_is_asked() {
        let root = tempfile::tempdir().unwrap();
        for (name, start, expected) in [
            ("torchrun", "#! /venv/bin/python3.12 -u\nimport torch", "/venv/bin/python3.12"),
            ("train", "#!/usr/bin/env python3\n", "python3"),
            ("python_job.sh", "#!/bin/sh\n", "python3"),
            ("empty", "", "python3"),
        ] {
            fs::write(root.path().join(name), start).unwrap();
            assert_eq!(interpreter(&root.path().join(name)), Path::new(expected), "{name}");
        }
        for python in ["python", "venv/bin/python3.13t"].map(Path::new) {
            assert_eq!(interpreter(python), python);
        }
    }
}
