//! Frames through shared memory, between two processes of one machine.
//!
//! The host makes the memory and passes it over a Unix socket. After that the socket only wakes a
//! sleeping reader, and tells each end at once when the other has died. A further lane is another
//! such connection, whose socket the host passes over the first, behind the lane's number.

mod distance;
mod ring;
mod socket;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use dxpu_tlp::Time;
use dxpu_tlp::memory::{Region, Span};
use memmap2::MmapRaw;
use nix::sys::socket::{MsgFlags, send};

use self::ring::{Reader, Writer};
use super::{Limits, Transport};
use crate::frame::MAX_LANES;
use crate::unix;

/// How often a thread that never sleeps looks at its sockets.
const CHECK_EVERY: Duration = Duration::from_millis(2);

struct Connection {
    socket: UnixStream,
    writer: Writer,
    reader: Reader,
    hung_up: bool,
    /// At a box, by their number.
    lanes: [Option<UnixStream>; MAX_LANES as usize],
}

impl Connection {
    /// The host writes the first half of the memory, the box the second.
    fn new(socket: UnixStream, file: &File, side: u64) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (memory, size) = (Region::from(MmapRaw::map_raw(file)?), ring::SIZE as u64);
        let half = |side| memory.part(side * size, size).ok_or(io::ErrorKind::InvalidData);
        let (writer, reader) = (Writer::new(half(side)?), Reader::new(half(1 - side)?));
        Ok(Self { socket, writer, reader, hung_up: false, lanes: Default::default() })
    }

    fn offer(socket: UnixStream) -> io::Result<Self> {
        let file = socket::send_memory(&socket, 2 * ring::SIZE)?;
        Self::new(socket, &file, 0)
    }

    /// Takes what is in the socket, or a part if the peer keeps it full.
    fn read_socket(&mut self) {
        let mut bytes = [0; 64];
        for _ in 0..4 * MAX_LANES {
            match socket::receive(&self.socket, &mut bytes) {
                Ok((count @ 1.., fd)) => {
                    if let Some((lane, fd)) =
                        self.lanes.get_mut(usize::from(bytes[count - 1])).zip(fd)
                    {
                        *lane = Some(fd.into());
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => return self.hung_up = true,
            }
        }
    }
}

pub(super) struct Shm {
    /// At a box: its socket, and a host that has connected but not sent its memory yet.
    listener: Option<(UnixListener, PathBuf)>,
    caller: Option<UnixStream>,
    connection: Option<Connection>,
    check_at: Time,
}

impl Shm {
    pub(super) fn listen(path: &Path) -> io::Result<Self> {
        let listener = unix::bind(path)?;
        listener.set_nonblocking(true)?;
        let listener = Some((listener, path.to_owned()));
        Ok(Self { listener, caller: None, connection: None, check_at: Time(0) })
    }

    pub(super) fn connect(path: &Path) -> io::Result<Self> {
        Ok(Self::over(Connection::offer(unix::connect(path)?)?))
    }

    fn over(connection: Connection) -> Self {
        Self { listener: None, caller: None, connection: Some(connection), check_at: Time(0) }
    }

    /// Returns an error if the connection was replaced: its epoch cannot go on.
    #[cold]
    fn check_sockets(&mut self) -> io::Result<()> {
        self.connection.iter_mut().for_each(Connection::read_socket);
        if let Some(Ok((caller, _))) = self.listener.as_ref().map(|(listener, _)| listener.accept())
        {
            self.caller = Some(caller);
        }
        let Some(caller) = self.caller.take() else { return Ok(()) };
        match socket::receive_memory(&caller, 2 * ring::SIZE) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.caller = Some(caller),
            // A caller that is no host of ours is hung up on, and disturbs nothing.
            Err(_) => {}
            Ok(file) => {
                if self.connection.replace(Connection::new(caller, &file, 1)?).is_some() {
                    return Err(io::Error::other("the path has a new user"));
                }
            }
        }
        Ok(())
    }
}

impl Transport for Shm {
    fn limits(&self) -> Limits {
        Limits {
            window_frames: ring::SLOTS * 3 / 4,
            burst: 24 << 10,
            is_shared_memory: true,
            ..Limits::NONE
        }
    }

    fn lane(&mut self, lane: u8) -> io::Result<Box<dyn Transport>> {
        let first = self.connection.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let connection = if self.listener.is_some() {
            first.read_socket();
            let socket = first.lanes[usize::from(lane)].take().ok_or(io::ErrorKind::NotFound)?;
            let file = socket::receive_memory(&socket, 2 * ring::SIZE)?;
            Connection::new(socket, &file, 1)?
        } else {
            let (own, theirs) = UnixStream::pair()?;
            let connection = Connection::offer(own)?;
            socket::send(&first.socket, &[lane], theirs.as_fd())?;
            connection
        };
        Ok(Box::new(Self::over(connection)))
    }

    #[inline]
    fn send(&mut self, _: Time, frames: &[Span<'_>]) -> io::Result<()> {
        if let Some(Connection { socket, writer, .. }) = &mut self.connection {
            writer.write(frames);
            if writer.must_wake() {
                // A full socket wakes it too, and a closed one is noticed by `receive`.
                let _ = send(socket.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
            }
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, now: Time) -> io::Result<Option<Span<'_>>> {
        let empty = |connection: &Connection| connection.reader.peek().is_none();
        if now >= self.check_at && self.connection.as_ref().is_none_or(empty) {
            self.check_at = now + CHECK_EVERY;
            self.check_sockets()?;
            if self
                .connection
                .take_if(|connection| connection.hung_up && empty(connection))
                .is_some()
            {
                return Err(io::Error::new(
                    io::ErrorKind::ConnectionReset,
                    "the other end's process is gone",
                ));
            }
        }
        Ok(self.connection.as_mut().and_then(|connection| connection.reader.read()))
    }

    /// A small frame is likely to be waited for, so the next must not hold up what follows from it.
    fn has_more(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| !connection.reader.was_small)
    }

    fn frame_memory(&mut self, bytes: usize) -> io::Result<Region> {
        let connection = self.connection.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let arena = connection.writer.memory.part(ring::ARENA_AT as u64, bytes as u64);
        Ok(arena.ok_or(io::ErrorKind::InvalidInput)?)
    }

    fn park(&mut self, watch: &mut dyn FnMut(BorrowedFd<'_>)) -> bool {
        self.listener.iter().for_each(|(listener, _)| watch(listener.as_fd()));
        self.caller.iter().for_each(|caller| watch(caller.as_fd()));
        let Some(Connection { socket, reader, .. }) = &self.connection else { return true };
        watch(socket.as_fd());
        reader.set_asleep(true);
        reader.peek().is_none()
    }

    fn unpark(&mut self) {
        self.connection.iter().for_each(|connection| connection.reader.set_asleep(false));
        self.check_at = Time(0);
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        if let Some((_, path)) = &self.listener {
            let _ = fs::remove_file(path);
        }
    }
}
