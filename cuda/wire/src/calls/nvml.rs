//! What only the box's NVML knows of the GPU.

use crate::calls;

/// What `ReadGauge` reads.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Gauge {
    /// `nvmlDeviceGetUtilizationRates`
    Utilization,
    /// `nvmlDeviceGetTemperature`
    Temperature,
    /// `nvmlDeviceGetPowerUsage`
    Power,
    /// `nvmlDeviceGetClockInfo`
    Clock,
    /// `nvmlSystemGetDriverVersion`
    DriverVersion,
}

impl Gauge {
    /// The bytes in a reading: `NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE`, which is the longest.
    pub const SIZE: usize = 80;

    /// The gauge with this number.
    pub fn numbered(number: u64) -> Option<Self> {
        [Self::Utilization, Self::Temperature, Self::Power, Self::Clock, Self::DriverVersion]
            .into_iter()
            .find(|&gauge| gauge as u64 == number)
    }
}

calls! { NVML in Executor:
    /// `which` is the sensor or the clock, for the gauges that have several.
    0x5c0 Wait ReadGauge(device: Ordinal, gauge: Int, which: Int, reading: Out(Gauge::SIZE as u128));
}
