use serde::{Deserialize, Serialize};
use uxdp::{OnExit, Polling, XdpMode, ZeroCopy};
use uxdp_io::Policy;

/// How an instance runs. A command that joins one may leave any of it unsaid, but not contradict it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// Whether interfaces are served through DPDK.
    pub dpdk: bool,
    /// The workers' CPUs.
    pub cpus: Option<Vec<u32>>,
    /// How workers wait for frames.
    #[serde(with = "polling")]
    pub polling: Option<Polling>,
    /// Whether traffic is dropped after a crash.
    pub fails_closed: Option<bool>,
    /// Whether sockets must have zero-copy, or must not.
    #[serde(default)]
    pub zero_copy: Option<bool>,
    /// Whether programs must be on the generic hook, or on the driver's.
    #[serde(default)]
    pub is_generic: Option<bool>,
}

impl Options {
    pub(crate) fn policy(&self) -> Policy {
        Policy {
            steer: None,
            on_exit: if self.fails_closed == Some(true) { OnExit::Closed } else { OnExit::Open },
            zero_copy: self
                .zero_copy
                .map_or(ZeroCopy::Auto, |is_on| if is_on { ZeroCopy::On } else { ZeroCopy::Off }),
            xdp_mode: self
                .is_generic
                .map_or(XdpMode::Auto, |is| if is { XdpMode::Generic } else { XdpMode::Native }),
        }
    }

    /// The flag by which `wanted` contradicts these.
    pub(crate) fn conflict(&self, wanted: &Self) -> Option<&'static str> {
        fn differs<T: Clone + Default + PartialEq>(own: &Option<T>, wanted: &Option<T>) -> bool {
            wanted.as_ref().is_some_and(|wanted| *wanted != own.clone().unwrap_or_default())
        }
        let flags = [
            ("--dpdk", wanted.dpdk && !self.dpdk),
            ("--cpus", differs(&self.cpus, &wanted.cpus)),
            ("--poll", differs(&self.polling, &wanted.polling)),
            ("--on-exit", differs(&self.fails_closed, &wanted.fails_closed)),
            ("--zero-copy", wanted.zero_copy.is_some() && wanted.zero_copy != self.zero_copy),
            ("--xdp-mode", wanted.is_generic.is_some() && wanted.is_generic != self.is_generic),
        ];
        flags.into_iter().find_map(|(flag, differs)| differs.then_some(flag))
    }
}

mod polling {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use uxdp::Polling;

    const NAMES: [(Polling, &str); 3] =
        [(Polling::Busy, "busy"), (Polling::Adaptive, "adaptive"), (Polling::Sleep, "sleep")];

    pub fn serialize<S: Serializer>(polling: &Option<Polling>, out: S) -> Result<S::Ok, S::Error> {
        NAMES.iter().find(|(known, _)| Some(*known) == *polling).map(|(_, name)| name).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Polling>, D::Error> {
        let name = Option::<String>::deserialize(from)?;
        Ok(NAMES.iter().find(|(_, known)| Some(*known) == name.as_deref()).map(|(polling, _)| *polling))
    }
}
