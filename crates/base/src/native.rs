//! Detects the host CPU: its features, cache hierarchy and execution pipes.

use std::fs;

use crate::{Feature, FeatureSet, Isa, Pipes, Target};

const CPU_DIRECTORY: &str = "/sys/devices/system/cpu/cpu0";

/// What Linux does not report keeps the value of [`Target::from_isa`]. The thread count is one.
pub fn detect_host() -> Target {
    let features: FeatureSet = Feature::ALL.iter().copied().filter(|feature| feature.is_detected()).collect();
    let isa = match Isa::Avx512.get_baseline_features().is_subset(&features) {
        _ if cfg!(target_arch = "aarch64") => Isa::Neon,
        true => Isa::Avx512,
        false => Isa::Avx2,
    };
    let generic = Target::from_isa(isa).with_features(features);
    let [l1, l2, l3] = [1, 2, 3].map(read_data_cache);
    let threads_per_core = count_cpus("topology/thread_siblings").unwrap_or(1);
    Target {
        fadd_pipes: detect_fadd_pipes().unwrap_or(generic.fadd_pipes),
        l1_bytes: l1.map_or(generic.l1_bytes, |cache| cache.bytes),
        l2_bytes: l2.map_or(generic.l2_bytes, |cache| cache.bytes),
        l3_bytes: l3.map_or(generic.l3_bytes, |cache| cache.bytes),
        core_count: l3.map_or(generic.core_count, |cache| cache.cpu_count.div_ceil(threads_per_core)),
        ..generic
    }
}

#[derive(Clone, Copy)]
struct Cache {
    bytes: usize,
    /// The logical CPUs that share it.
    cpu_count: usize,
}

fn read_attribute(path: &str) -> Option<String> {
    Some(fs::read_to_string(format!("{CPU_DIRECTORY}/{path}")).ok()?.trim().into())
}

/// The number of bits set in the hexadecimal CPU mask at `path`, unless it is zero.
fn count_cpus(path: &str) -> Option<usize> {
    let count: u32 = read_attribute(path)?.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
    (count > 0).then_some(count as usize)
}

fn read_data_cache(level: u32) -> Option<Cache> {
    (0..4).find_map(|index| {
        let read_field = |name| read_attribute(&format!("cache/index{index}/{name}"));
        if read_field("level")?.parse() != Ok(level) || read_field("type")? == "Instruction" {
            return None;
        }
        let kib: usize = read_field("size")?.strip_suffix('K')?.parse().ok()?;
        let cpu_count = count_cpus(&format!("cache/index{index}/shared_cpu_map")).unwrap_or(1);
        (kib > 0).then_some(Cache { bytes: kib << 10, cpu_count })
    })
}

/// Every Zen core has two adders beside its two FMA pipes. Their latency is 3 cycles, and 2 from Zen 5 on.
#[cfg(target_arch = "x86_64")]
fn detect_fadd_pipes() -> Option<Pipes> {
    use std::arch::x86_64::__cpuid;
    const FIRST_ZEN_FAMILY: u32 = 0x17;
    const ZEN_5_FAMILY: u32 = 0x1a;
    let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
    let is_amd = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD";
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let latency = if family >= ZEN_5_FAMILY { 2 } else { 3 };
    (is_amd && family >= FIRST_ZEN_FAMILY).then_some(Pipes { count: 2, latency })
}

/// Arm cores add in their FMA pipes.
#[cfg(target_arch = "aarch64")]
fn detect_fadd_pipes() -> Option<Pipes> {
    None
}
