//! Leasing the path that `dxpu run` named, and setting the device up as it asked.

use std::io::ErrorKind;
use std::time::Duration;

use dxpu_accel::{Driver, Error, Tuning};
use dxpu_cuda_wire::Status;
use dxpu_cuda_wire::settings::PATH;
use dxpu_proxy_host::local::{LocalBus, Options};
use dxpu_tlp::Bus;
use dxpu_tlp::memory::Region;

type Path = (Options, [usize; 3], [Option<f64>; 3]);

pub(super) fn open() -> Result<Driver<LocalBus>, (Status, String)> {
    let path = std::env::var(PATH).ok().and_then(|json| serde_json::from_str::<Path>(&json).ok());
    let path = path.ok_or_else(|| {
        (Status::NO_DEVICE, "this program was not started by `dxpu run`".to_owned())
    })?;
    set_up(path).map_err(|error| match &error {
        Error::Bus(cause) if cause.kind() == ErrorKind::ResourceBusy => {
            (Status::DEVICE_UNAVAILABLE, error.to_string())
        }
        _ => (Status::NO_DEVICE, error.to_string()),
    })
}

fn set_up((options, sizes, rates): Path) -> Result<Driver<LocalBus>, Error> {
    let ([tags, max_read, max_payload], [read_rate, write_rate, link_rate]) = (sizes, rates);
    let mut driver = Driver::open(LocalBus::open(&options)?)?;
    driver.tune(Tuning { tags, max_read, max_payload, read_rate, write_rate, link_rate })?;
    if let Some(wanted) = options.round_trip {
        calibrate(&mut driver, wanted, max_read)?;
    }
    Ok(driver)
}

/// Sets the delay so that a whole read by the device takes `wanted`.
fn calibrate(driver: &mut Driver<LocalBus>, wanted: Duration, bytes: usize) -> Result<(), Error> {
    let address = driver.bus().map(&Region::lazy(bytes)?, false)?;
    let count = (5_000_000 / wanted.as_nanos().max(1) as u64).clamp(1, 301);
    // While the two ends share a core, reads take too long. So the quickest round counts, and
    // between rounds both sleep, which lets the scheduler part them.
    let (mut own, mut delay) = (Duration::MAX, Duration::ZERO);
    for round in 0..6 {
        driver.bus().set_delay(delay);
        let mut times = driver.probe(address, bytes as u64, count)?;
        times.sort();
        let measured = times.get(times.len() / 2).copied().unwrap_or_default();
        // Holding frames back has a cost of its own, which the first round does not show.
        own = measured.saturating_sub(delay).min(if round == 1 { Duration::MAX } else { own });
        delay = wanted.saturating_sub(own);
        std::thread::sleep(Duration::from_millis(2));
    }
    if own > wanted.mul_f64(1.1) {
        crate::ffi::say(format!("--rtt cannot be met: a read takes {own:.1?} with no delay"));
    }
    driver.bus().set_delay(delay);
    Ok(driver.bus().unmap(address)?)
}
