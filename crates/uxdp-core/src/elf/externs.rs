//! `__kconfig` variables, which the loader fills from the running kernel's configuration.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::sync::LazyLock;

use uxdp_maps::{MapDef, MapKind, flags};

use super::ObjectFile;
use crate::MapSpec;
use crate::btf::{Kind, Type};

const MAX_CONFIG_SIZE: usize = 1 << 20;

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// A value of the running kernel's build configuration, such as `CONFIG_HZ`, or one of libbpf's
/// `LINUX_*` values.
pub fn kernel_config(name: &str) -> Option<String> {
    static CONFIG: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
        let text = std::fs::read_to_string(format!("/boot/config-{}", release())).or_else(|_| {
            let mut text = String::new();
            flate2::read::GzDecoder::new(std::fs::File::open("/proc/config.gz")?)
                .read_to_string(&mut text)
                .map(|_| text)
        });
        text.unwrap_or_default()
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    });
    match name {
        "LINUX_KERNEL_VERSION" => {
            let parts: Vec<u32> = release()
                .split(|letter: char| !letter.is_ascii_digit())
                .take(3)
                .map(|part| part.parse().unwrap_or(0))
                .collect();
            Some(
                (0..3)
                    .fold(0, |version, index| {
                        version << 8 | parts.get(index).map_or(0, |part| *part.min(&255))
                    })
                    .to_string(),
            )
        }
        "LINUX_HAS_BPF_COOKIE" | "LINUX_HAS_SYSCALL_WRAPPER" => Some("1".into()),
        _ => CONFIG.get(name).cloned(),
    }
}

/// Writes a configuration value into a variable's bytes.
fn encode(value: &str, ty: Type<'_>, bytes: &mut [u8]) -> Option<()> {
    let number = match (value, ty.kind()) {
        (text, Kind::Array) => {
            let text = text.strip_prefix('"')?.strip_suffix('"')?;
            bytes.split_last_mut()?.1.iter_mut().zip(text.bytes()).for_each(|(byte, letter)| *byte = letter);
            return Some(());
        }
        ("n" | "y" | "m", Kind::Enum) => "nym".find(value)? as i128,
        ("n" | "y", _) if ty.is_bool() => i128::from(value == "y"),
        ("n" | "y" | "m", _) => value.as_bytes()[0].into(),
        _ => value
            .strip_prefix("0x")
            .map_or_else(|| value.parse(), |digits| i128::from_str_radix(digits, 16))
            .ok()?,
    };
    bytes.copy_from_slice(number.to_le_bytes().get(..bytes.len())?);
    Some(())
}

impl ObjectFile {
    pub(super) fn find_config(&mut self) {
        let Some(section) = self.btf.as_ref().and_then(|btf| btf.find(Kind::Section, ".kconfig")) else {
            return;
        };
        let weak: HashSet<_> =
            self.elf.symbols.iter().filter(|symbol| symbol.weak).map(|symbol| symbol.name.as_str()).collect();
        let mut data = Vec::new();
        for variable in section.members() {
            let offset = data.len().next_multiple_of(8);
            let end =
                variable.ty.size().map(|size| offset + size as usize).filter(|end| *end <= MAX_CONFIG_SIZE);
            let filled = end.ok_or("has no usable size").and_then(|end| {
                data.resize(end, 0);
                match kernel_config(variable.name) {
                    Some(value) => encode(&value, variable.ty.resolved(), &mut data[offset..])
                        .ok_or("has a type that does not suit its value"),
                    None if weak.contains(variable.name) => Ok(()),
                    None => Err("this kernel's configuration lacks; declare it __weak"),
                }
            });
            self.config.insert(
                variable.name.into(),
                filled.map(|()| (self.maps.len(), offset as u32)).map_err(Into::into),
            );
        }
        let def = MapDef::new(MapKind::Array, 4, data.len() as u32, 1).with_flags(flags::RDONLY_PROG);
        self.maps.push(MapSpec { data: Some(data.into()), frozen: true, ..MapSpec::new(".kconfig", def) });
    }
}
