//! The process that serves one path. Each allocation has its own, so a device that crashes or
//! hangs harms no other, and nothing of one tenant's outlives it.
//!
//! It reads its job as a line of JSON, answers in lines of JSON, and ends when its input closes.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use dxpu_api::node::Counters;
use dxpu_fabric::frame::Route;
use dxpu_fabric::transport::{Capture, Endpoint};
use dxpu_fabric::{Clock, Link, Settings, WallClock};
use dxpu_tlp::Time;
use serde::{Deserialize, Serialize};

use crate::fault::Faulty;
use crate::health::Health;
use crate::peers::Meeting;
use crate::{Backend, Slot};

/// How stale the counters that the box has may be.
const REPORT_AFTER: Duration = Duration::from_millis(250);

/// The variable in which a worker that starts afresh finds its job.
const JOB_VARIABLE: &str = "DXPU_WORKER_JOB";
/// This worker's job, with the endpoint that it got.
static JOB: OnceLock<String> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) backend: Backend,
    /// Where to listen: the first of these that is free.
    pub(crate) endpoints: Vec<String>,
    pub(crate) route: Route,
    pub(crate) settings: Settings,
    pub(crate) meeting: Meeting,
    pub(crate) capture: Option<Capture>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum News {
    Open(String),
    Failed(String),
    Counters(Counters),
}

fn tell(news: &News) -> io::Result<()> {
    io::stdout().write_all((serde_json::to_string(news)? + "\n").as_bytes())
}

/// Ends the worker, which its host sees as a surprise removal.
pub(crate) fn lose(why: impl std::fmt::Display) {
    tracing::warn!("the device is lost: {why}");
    std::process::exit(1);
}

/// Starts the worker afresh on the same endpoint, which ends all that it holds of the device.
/// Returns only if this process is no worker.
pub(crate) fn renew(why: &str) {
    let Some(job) = JOB.get() else { return };
    tracing::info!("a path's process starts afresh: {why}");
    let (mut command, mut words) = (Command::new("/proc/self/exe"), env::args_os());
    command.arg0(words.next().unwrap_or_default()).args(words).env(JOB_VARIABLE, job);
    lose(format!("its process cannot start afresh: {}", command.exec()));
}

fn open(job: &Job, now: Time) -> io::Result<(Slot, Endpoint)> {
    let function = Box::new(Faulty::new(job.backend.open()?, || lose("`dxpu fault` removed it")));
    let mut result = Err(io::Error::other("the box has no endpoint to listen on"));
    for endpoint in &job.endpoints {
        result = endpoint.parse::<Endpoint>()?.listen();
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            break;
        }
    }
    let (mut transport, bound) = result?;
    if let Some(capture) = &job.capture {
        transport = capture.wrap(transport)?;
    }
    if let Err(error) = function.listen(job.route.path, &bound.to_string()) {
        tracing::warn!("`dxpu fault` will not reach this device: {error}");
    }
    let mut slot = Slot::new(Link::listen(transport, job.route, job.settings, now), function);
    slot.meet_at(job.meeting.clone());
    Ok((slot, bound))
}

/// The whole of a worker process.
pub fn run() -> io::Result<()> {
    static STOP: AtomicBool = AtomicBool::new(false);
    let (input, mut line) = (io::stdin(), env::var(JOB_VARIABLE).unwrap_or_default());
    if line.is_empty() {
        input.read_line(&mut line)?;
    }
    let (job, mut clock): (Job, _) = (serde_json::from_str(&line)?, WallClock::default());
    let (mut slot, bound) = match open(&job, clock.now()) {
        Ok((slot, bound)) => (slot, bound.to_string()),
        Err(error) => return tell(&News::Failed(error.to_string())),
    };
    let path = job.route.path;
    let _ = JOB.set(serde_json::to_string(&Job { endpoints: vec![bound.clone()], ..job })?);
    tell(&News::Open(bound))?;
    // A thread that is polling does not look at its descriptors.
    thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        STOP.store(true, Ordering::Relaxed);
    })?;

    let (mut report_at, mut reported, mut health) = (Time::NEVER, 0, Health::default());
    while !STOP.load(Ordering::Relaxed) {
        let now = clock.now();
        let (busy, next) = slot.poll(now);
        if now >= report_at {
            let mut counters = Counters::new();
            slot.counters(&mut |name, count| _ = counters.insert(name.to_owned(), count));
            tell(&News::Counters(counters))?;
            health.look(path, slot.parts().0);
            report_at = Time::NEVER;
        }
        let (links, function) = slot.all_parts();
        let changes = links[0].counters().tlps_received + links[0].counters().dropped();
        if changes != std::mem::replace(&mut reported, changes) || busy {
            report_at = report_at.min(now + REPORT_AFTER);
        }
        if clock.polls(busy, next.min(report_at), links) {
            continue;
        }
        let mut wakers = function.wakers();
        wakers.push(input.as_fd());
        clock.sleep(next.min(report_at), links, &wakers);
    }
    Ok(())
}
