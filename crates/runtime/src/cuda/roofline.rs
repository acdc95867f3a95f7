//! A GPU's roofline.

use std::time::Duration;

use super::{Context, Stream};
use crate::Result;

/// The peak float32 FLOP/s of GPU `ordinal` without tensor cores, computed from its clock rate.
pub fn compute_peak_flops(ordinal: u32) -> Result<f64> {
    let properties = &Context::get_or_create(ordinal)?.properties;
    let lanes = if properties.gpu.capability == 80 { 64 } else { 128 };
    Ok((2 * lanes * properties.gpu.multiprocessors * properties.clock_rate_khz) as f64 * 1e3)
}

/// The bytes per second that GPU `ordinal` reads and writes in a large copy.
pub fn measure_memory_bandwidth(ordinal: u32) -> Result<f64> {
    let context = Context::get_or_create(ordinal)?;
    let (mut stream, bytes) = (Stream::new(context)?, context.properties.total_bytes / 128);
    let (source, destination) = (stream.allocate(bytes)?, stream.allocate(bytes)?);
    let mut min_time = Duration::MAX;
    for _ in 0..5 {
        let start = stream.record_event()?;
        stream.copy_device_to_device(&destination, &source)?;
        let end = stream.record_event()?;
        stream.synchronize()?;
        min_time = min_time.min(end.duration_since(&start)?);
    }
    Ok(2.0 * bytes as f64 / min_time.as_secs_f64())
}
