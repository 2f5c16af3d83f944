//! Passing the shared memory, and the sockets of further lanes, from host to box.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The first bytes on the socket; the last is the version of the memory's layout.
const GREETING: [u8; 8] = *b"dxpushm1";

/// Makes memory that can never shrink, so that no access to it can fault, and sends it.
pub(super) fn send_memory(socket: &UnixStream, bytes: usize) -> io::Result<File> {
    let file = File::from(memfd_create(
        c"dxpu-path",
        MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
    )?);
    file.set_len(bytes as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
    send(socket, &GREETING, file.as_fd())?;
    Ok(file)
}

/// Takes what [`send_memory`] sent, without blocking.
pub(super) fn receive_memory(socket: &UnixStream, bytes: usize) -> io::Result<File> {
    let mut greeting = [0; 8];
    let (_, fd) = receive(socket, &mut greeting)?;
    let file = File::from(fd.filter(|_| greeting == GREETING).ok_or(io::ErrorKind::InvalidData)?);
    let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
    let safe = seals.contains(SealFlag::F_SEAL_SHRINK) && file.metadata()?.len() == bytes as u64;
    if safe { Ok(file) } else { Err(io::ErrorKind::InvalidData.into()) }
}

pub(super) fn send(socket: &UnixStream, bytes: &[u8], fd: BorrowedFd<'_>) -> io::Result<()> {
    let fds = [fd.as_raw_fd()];
    let (data, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(&fds)]);
    sendmsg::<()>(socket.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// The count of bytes, and the descriptor that came with the last of them. Does not block.
pub(super) fn receive(socket: &UnixStream, out: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let (mut data, mut space) = ([IoSliceMut::new(out)], nix::cmsg_space!([RawFd; 253]));
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let received = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), flags)?;
    let mut last = None;
    for message in received.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = message {
            // SAFETY: the kernel has just made these descriptors for us.
            fds.into_iter().for_each(|fd| last = Some(unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((received.bytes, last))
}
