//! The names of functions in the kernel and in executable files.

use uxdp_core::Plain;

#[derive(Default)]
pub struct Symbols(Vec<(u64, u64, String)>);

impl FromIterator<(u64, u64, String)> for Symbols {
    /// Takes each function's address, size and name.
    fn from_iter<I: IntoIterator<Item = (u64, u64, String)>>(symbols: I) -> Self {
        let mut symbols: Vec<_> = symbols.into_iter().filter(|(address, ..)| *address != 0).collect();
        symbols.sort_unstable();
        Self(symbols)
    }
}

impl Symbols {
    /// There are none for a user from whom the kernel hides its addresses.
    pub fn of_kernel() -> Self {
        let symbol = |line: &str| {
            let [address, "t" | "T", name, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((u64::from_str_radix(address, 16).ok()?, u64::MAX, name.to_owned()))
        };
        std::fs::read_to_string("/proc/kallsyms").unwrap_or_default().lines().filter_map(symbol).collect()
    }

    pub fn name(&self, address: u64) -> Option<String> {
        let (start, size, name) = self.0[..self.0.partition_point(|(start, ..)| *start <= address)].last()?;
        (address - start < *size)
            .then(|| Plain(shorten(&format!("{:#}", rustc_demangle::demangle(name)))).to_string())
    }
}

/// Leaves out the modules before each type, which would fill a frame of a flame graph.
fn shorten(name: &str) -> String {
    let name = name.find("::<impl ").map_or(name, |at| &name[at + 2..]);
    let from_type = |path: &str| {
        let starts = std::iter::once(0).chain(path.match_indices("::").map(|(at, _)| at + 2));
        starts
            .map(|at| &path[at..])
            .find(|rest| rest.starts_with(char::is_uppercase))
            .unwrap_or(path)
            .to_owned()
    };
    name.split_inclusive(['<', '>', ' ', '&']).map(from_type).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn types_lose_their_modules() {
        for (long, short) in [
            ("<uxdp_io::queue::Queue as uxdp_io::port::Port>::receive", "<Queue as Port>::receive"),
            ("uxdp::resting::<impl uxdp::Worker>::rest", "<impl Worker>::rest"),
            ("uxdp_maps::table::update", "uxdp_maps::table::update"),
        ] {
            assert_eq!(super::shorten(long), short);
        }
    }
}
