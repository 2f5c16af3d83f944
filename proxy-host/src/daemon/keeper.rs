//! The thread that holds a path while no program does, and takes it back from one that has ended.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dxpu_api::agent::{Handle, PathStatus};
use dxpu_api::node::Learnt;
use dxpu_fabric::Settings;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::{learnt, lock, plug};
use crate::HostProxy;
use crate::local::lease::{self, Answer, Counters, Grant};

/// How long a box may take to start a path's process afresh, after a program has spoilt it.
const RENEWAL: Duration = Duration::from_secs(6);

/// A program that wants the path, and where to say whether it got it.
type Offer = (UnixStream, Sender<bool>);

/// The way to a keeper's thread, which ends when this is dropped.
pub(super) struct Keeper {
    offers: Option<Sender<Offer>>,
    ending: Arc<AtomicBool>,
    bell: Arc<EventFd>,
    status: Arc<Mutex<PathStatus>>,
    thread: Option<JoinHandle<()>>,
}

struct Held {
    grant: Grant,
    proxy: HostProxy,
    lease: Option<UnixStream>,
    /// See [`death_of`].
    death: Option<OwnedFd>,
    /// The keeper has been dropped.
    ending: Arc<AtomicBool>,
    /// The counters of the epochs that are over.
    past: Counters,
}

impl Keeper {
    /// Plugs the device in, and keeps it so.
    pub(super) fn start(grant: Grant, agent: Handle) -> Result<(Self, Learnt), String> {
        let (proxy, lease, death, past) = Default::default();
        let ending = Arc::<AtomicBool>::default();
        let mut held = Held { grant, proxy, lease, death, ending: Arc::clone(&ending), past };
        held.take_path()?;
        let row = learnt(&held.proxy, held.grant.entry);
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let bell =
            Arc::new(EventFd::from_flags(flags).map_err(|error| format!("no eventfd: {error}"))?);
        let (status, (offers, inbox)) = (Arc::<Mutex<PathStatus>>::default(), mpsc::channel());
        let thread = thread::Builder::new().name("keeper".into()).spawn({
            let (bell, status) = (bell.clone(), status.clone());
            move || {
                if let Err(why) = held.keep(&inbox, &bell, &status) {
                    lock(&status).lost = Some(why);
                    agent.wake();
                }
            }
        });
        let thread = Some(thread.map_err(|error| format!("no thread: {error}"))?);
        Ok((Self { offers: Some(offers), ending, bell, status, thread }, row))
    }

    pub(super) fn status(&self) -> PathStatus {
        lock(&self.status).clone()
    }

    /// Offers the path's lease to a program. The answer is `true` if it was granted.
    pub(super) fn offer(&self, program: UnixStream) -> Receiver<bool> {
        let (reply, answer) = mpsc::channel();
        if self.offers.as_ref().is_some_and(|offers| offers.send((program, reply)).is_ok()) {
            let _ = self.bell.write(1);
        }
        answer
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.offers = None;
        self.ending.store(true, Ordering::Relaxed);
        let _ = self.bell.write(1);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn add(total: &mut Counters, name: &str, count: u64) {
    let sum = total.entry(name.to_owned()).or_default();
    *sum = if dxpu_fabric::Counters::is_gauge(name) { count } else { sum.saturating_add(count) };
}

/// Becomes readable when the process that opened this socket ends. The socket itself stays open
/// for as long as any child that the process forked.
fn death_of(program: &UnixStream) -> Option<OwnedFd> {
    let pid = getsockopt(program, PeerCredentials).ok()?.pid();
    // SAFETY: `pidfd_open` takes no pointers, and the descriptor that it returns is nobody else's.
    unsafe {
        let fd = libc::syscall(libc::SYS_pidfd_open, pid, 0);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as _))
    }
}

impl Held {
    /// Starts a new epoch, which resets the device and shuts out whoever had the path.
    fn take_path(&mut self) -> Result<(), String> {
        // An idle path need not poll, and can ask less often whether its box is there.
        let settings = Settings {
            spin: Duration::ZERO,
            timeout: Duration::from_secs(4),
            key: Some(self.grant.key),
            ..Settings::default()
        };
        self.proxy = HostProxy::default();
        plug(&mut self.proxy, self.grant.entry, &self.grant.endpoint, self.grant.route, settings)
    }

    fn counters(&self) -> Counters {
        let mut total = self.past.clone();
        if self.lease.is_none() {
            self.proxy.counters(self.grant.entry, &mut |name, count| add(&mut total, name, count));
        }
        total
    }

    fn keep(
        &mut self,
        inbox: &Receiver<Offer>,
        bell: &EventFd,
        status: &Mutex<PathStatus>,
    ) -> Result<(), String> {
        loop {
            lock(status).counters = self.counters();
            match &self.lease {
                Some(program) => {
                    let death = self.death.as_ref().map_or(program.as_fd(), AsFd::as_fd);
                    let mut fds = [program.as_fd(), death, bell.as_fd()]
                        .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                    let _ = poll(&mut fds, PollTimeout::NONE);
                    if fds[..2].iter().any(|fd| fd.any() == Some(true)) {
                        self.end_lease()?;
                    }
                }
                None => {
                    self.proxy.wait(Duration::MAX, &[bell.as_fd()]);
                    while self.proxy.next_event().is_some() {}
                    self.proxy.device(self.grant.entry).map_err(|error| error.to_string())?;
                }
            }
            let _ = bell.read();
            loop {
                match inbox.try_recv() {
                    Ok((program, reply)) => _ = reply.send(self.lend(program)),
                    Err(mpsc::TryRecvError::Empty) => break,
                    Err(mpsc::TryRecvError::Disconnected) => {
                        // A program that still has the path must lose it.
                        return if self.lease.take().is_some() { self.take_path() } else { Ok(()) };
                    }
                }
            }
        }
    }

    fn lend(&mut self, program: UnixStream) -> bool {
        if self.lease.is_some() {
            return false;
        }
        self.past = self.counters();
        self.proxy.unplug(self.grant.entry);
        // A program that has gone already is noticed like any other.
        let _ = lease::write_line(&program, &Answer::Ok(self.grant.clone()));
        self.death = death_of(&program);
        self.lease = Some(program);
        true
    }

    fn end_lease(&mut self) -> Result<(), String> {
        let last_words =
            self.lease.take().map(|program| lease::read_line(&program, Duration::from_millis(100)));
        let reported: Counters = last_words.and_then(Result::ok).unwrap_or_default();
        for (name, &count) in &reported {
            if self.past.contains_key(name) {
                add(&mut self.past, name, count);
            }
        }
        let deadline = Instant::now() + RENEWAL;
        loop {
            let taken = self.take_path();
            if taken.is_ok() || Instant::now() > deadline || self.ending.load(Ordering::Relaxed) {
                return taken;
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}
