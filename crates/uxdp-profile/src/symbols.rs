//! The names of functions in the kernel and in executable files.

use uxdp::Plain;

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
            .then(|| Plain(format_args!("{:#}", rustc_demangle::demangle(name))).to_string())
    }
}
