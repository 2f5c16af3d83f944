//! Starts a program with a userfaultfd.
//!
//! Only a process itself can make one for its memory, though any that holds it can then use it. So
//! the child is stopped before its first instruction, makes that one system call, and is let go.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use crate::written::Kernel;

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub(crate) fn spawn(command: &mut Command) -> io::Result<(Child, Kernel)> {
    // SAFETY: the closure makes one system call, which takes no pointer.
    unsafe {
        command
            .pre_exec(|| checked(libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize)).map(drop))
    };
    let mut child = command.spawn()?;
    let pid = child.id() as libc::pid_t;
    match make_userfaultfd(pid).and_then(|fd| Kernel::of(copy_of(pid, fd)?, &pid.to_string())) {
        Ok(kernel) => Ok((child, kernel)),
        Err(error) => {
            let _ = child.kill().and_then(|()| child.wait());
            Err(io::Error::other(format!(
                "cannot track its writes, which needs Linux 6.7: {error}"
            )))
        }
    }
}

/// Our own descriptor for a descriptor of `pid`.
fn copy_of(pid: libc::pid_t, fd: i32) -> io::Result<File> {
    // SAFETY: both calls take only numbers, and return a new descriptor that nothing else owns.
    unsafe {
        let process =
            File::from_raw_fd(checked(libc::syscall(libc::SYS_pidfd_open, pid, 0))? as i32);
        let copy = checked(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0))?;
        Ok(File::from_raw_fd(copy as i32))
    }
}

#[cfg(target_arch = "x86_64")]
fn make_userfaultfd(pid: libc::pid_t) -> io::Result<i32> {
    const SYSCALL: usize = 0x050f;
    let trace = |request, address: usize, data: usize| {
        // SAFETY: each use below passes a number, or a pointer to what its request reads or fills.
        checked(unsafe {
            libc::syscall(
                libc::SYS_ptrace,
                libc::c_long::from(request),
                libc::c_long::from(pid),
                address,
                data,
            )
        })
    };
    let stopped = || {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        checked(unsafe { libc::waitpid(pid, &mut status, 0) }.into())?;
        let trapped = libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP;
        if trapped { Ok(()) } else { Err(io::Error::other("it got a signal at its start")) }
    };
    stopped()?;
    // SAFETY: all zeros is a valid value of this plain C structure.
    let (mut before, mut code): (libc::user_regs_struct, usize) =
        (unsafe { std::mem::zeroed() }, 0);
    trace(libc::PTRACE_GETREGS, 0, &raw mut before as usize)?;
    let entry = before.rip as usize;
    trace(libc::PTRACE_PEEKTEXT, entry, &raw mut code as usize)?;
    let (rax, rdi) = (libc::SYS_userfaultfd as u64, crate::written::FLAGS as u64);
    let mut call = libc::user_regs_struct { rax, rdi, ..before };
    trace(libc::PTRACE_POKETEXT, entry, SYSCALL)?;
    trace(libc::PTRACE_SETREGS, 0, &raw const call as usize)?;
    trace(libc::PTRACE_SINGLESTEP, 0, 0)?;
    stopped()?;
    trace(libc::PTRACE_GETREGS, 0, &raw mut call as usize)?;
    trace(libc::PTRACE_POKETEXT, entry, code)?;
    trace(libc::PTRACE_SETREGS, 0, &raw const before as usize)?;
    trace(libc::PTRACE_DETACH, 0, 0)?;
    match call.rax as i32 {
        fd @ 0.. => Ok(fd),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn make_userfaultfd(_: libc::pid_t) -> io::Result<i32> {
    Err(io::ErrorKind::Unsupported.into())
}
