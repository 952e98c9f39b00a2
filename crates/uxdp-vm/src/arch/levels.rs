//! The levels of x86-64, which say what instructions code may use.

use uxdp_core::{Error, Result};

/// For levels 2 to 4, each feature that it adds, and whether this processor has it.
fn features() -> [Vec<(&'static str, bool)>; 3] {
    macro_rules! has {
        ($($feature:tt),*) => { vec![$(($feature, std::arch::is_x86_feature_detected!($feature))),*] };
    }
    [
        has!("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cmpxchg16b"),
        has!("avx", "avx2", "bmi1", "bmi2", "fma", "lzcnt", "movbe", "f16c", "xsave"),
        has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    ]
}

/// The highest level that this processor has.
pub fn host_cpu_level() -> u8 {
    let above_first = features().iter().take_while(|level| level.iter().all(|(_, has)| *has)).count();
    1 + above_first as u8
}

/// LLVM's name of a level.
pub fn cpu_name(level: u8) -> Result<String> {
    match level {
        1 => Ok("x86-64".into()),
        2..=4 => Ok(format!("x86-64-v{level}")),
        _ => Err(Error::invalid(format!("x86-64 has levels 1 to 4, not {level}"))),
    }
}

/// An error unless this processor can run the code of a level.
pub fn check_cpu_level(level: u8) -> Result<()> {
    let name = cpu_name(level)?;
    let needed = features().into_iter().take(usize::from(level) - 1).flatten();
    let missing = uxdp_core::name_list(needed.filter(|(_, has)| !has).map(|(feature, _)| feature));
    match host_cpu_level() {
        own if own >= level => Ok(()),
        own => Err(Error::invalid(format!(
            "this processor has x86-64 levels 1 to {own}, not {level}: for {name} it lacks {missing}"
        ))),
    }
}
