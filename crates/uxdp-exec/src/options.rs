use serde::{Deserialize, Serialize};
use uxdp_core::{Error, Result};
use uxdp_io::{OnExit, Policy, Polling, XdpMode, ZeroCopy};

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
    /// Whether traffic is kept from the host's stack after a crash.
    pub fails_closed: Option<bool>,
    /// Whether the kernel then runs the programs.
    #[serde(default)]
    pub falls_back: bool,
    /// The traffic that the programs get, as it was typed.
    #[serde(default)]
    pub steer: Option<String>,
    /// Whether sockets must have zero-copy, or must not.
    #[serde(default)]
    pub zero_copy: Option<bool>,
    /// Whether programs must be on the generic hook, or on the driver's.
    #[serde(default)]
    pub is_generic: Option<bool>,
    /// Where the metrics are served.
    #[serde(default)]
    pub metrics: Option<std::net::SocketAddr>,
    /// The maps whose numbers are among the metrics.
    #[serde(default)]
    pub metrics_maps: Vec<String>,
    /// Whether programs are specialised on their traffic.
    #[serde(default)]
    pub hot_path: Option<uxdp_vm::HotPath>,
    /// Whether a program that uxdp cannot run faithfully is refused, and not left to the kernel.
    #[serde(default)]
    pub refuses: Option<bool>,
}

impl Options {
    /// With this for what becomes of the traffic after a crash, if that was said.
    pub fn with_on_exit(self, on_exit: Option<OnExit>) -> Self {
        Self {
            fails_closed: on_exit.map(|on_exit| on_exit != OnExit::Open),
            falls_back: on_exit == Some(OnExit::Kernel),
            ..self
        }
    }

    pub(crate) fn on_exit(&self) -> Option<OnExit> {
        self.fails_closed.map(|is_closed| match (self.falls_back, is_closed) {
            (true, _) => OnExit::Kernel,
            (_, true) => OnExit::Closed,
            _ => OnExit::Open,
        })
    }

    /// With what was left unsaid as an `earlier` instance had it.
    pub(crate) fn or(self, earlier: Self) -> Self {
        let on_exit = self.on_exit().or(earlier.on_exit());
        let merged = Self {
            dpdk: self.dpdk || earlier.dpdk && self.fails_closed.is_none(),
            steer: self.steer.or(earlier.steer),
            cpus: self.cpus.or(earlier.cpus),
            polling: self.polling.or(earlier.polling),
            zero_copy: self.zero_copy.or(earlier.zero_copy),
            is_generic: self.is_generic.or(earlier.is_generic),
            hot_path: self.hot_path.or(earlier.hot_path),
            refuses: self.refuses.or(earlier.refuses),
            ..self
        };
        merged.with_on_exit(on_exit)
    }

    pub(crate) fn refuses(&self) -> bool {
        self.refuses == Some(true)
    }

    /// Whether a program moves to the kernel if its interface cannot be served. The fallback tries again instead, and a mode
    /// that was insisted on fails.
    pub(crate) fn yields_to_kernel(&self) -> bool {
        !self.refuses() && !self.falls_back && self.zero_copy != Some(true) && self.is_generic.is_none()
    }

    pub(crate) fn policy(&self) -> Result<Policy> {
        Ok(Policy {
            steer: self
                .steer
                .as_deref()
                .map(str::parse)
                .transpose()
                .map_err(|why| Error::invalid(format!("--steer: {why}")))?,
            on_exit: self.on_exit().unwrap_or_default(),
            zero_copy: self
                .zero_copy
                .map_or(ZeroCopy::Auto, |is_on| if is_on { ZeroCopy::On } else { ZeroCopy::Off }),
            xdp_mode: self
                .is_generic
                .map_or(XdpMode::Auto, |is| if is { XdpMode::Generic } else { XdpMode::Native }),
        })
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
            ("--on-exit", differs(&self.on_exit(), &wanted.on_exit())),
            ("--steer", differs(&self.steer, &wanted.steer)),
            ("--zero-copy", wanted.zero_copy.is_some() && wanted.zero_copy != self.zero_copy),
            ("--xdp-mode", wanted.is_generic.is_some() && wanted.is_generic != self.is_generic),
            ("--hot-path", differs(&self.hot_path, &wanted.hot_path)),
            ("--unsupported", differs(&self.refuses, &wanted.refuses)),
            ("--metrics", wanted.metrics.is_some() && wanted.metrics != self.metrics),
            ("--metrics-map", wanted.metrics_maps.iter().any(|map| !self.metrics_maps.contains(map))),
        ];
        flags.into_iter().find_map(|(flag, differs)| differs.then_some(flag))
    }
}

mod polling {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use uxdp_io::Polling;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_may_leave_out_a_setting_but_not_contradict_one() {
        let running =
            Options { dpdk: true, cpus: Some(vec![1]), zero_copy: Some(true), ..Options::default() };
        let conflict = |wanted| running.conflict(&wanted);
        assert_eq!(conflict(Options::default()), None);
        assert_eq!(
            conflict(Options { polling: Some(Polling::Adaptive), ..running.clone() }),
            None,
            "that is the default"
        );
        assert_eq!(conflict(Options { cpus: Some(vec![2]), ..Options::default() }), Some("--cpus"));
        assert_eq!(conflict(Options { zero_copy: Some(false), ..Options::default() }), Some("--zero-copy"));
        assert_eq!(Options::default().conflict(&running), Some("--dpdk"));
    }

    #[test]
    fn the_first_releases_options_are_read() {
        let options: Options =
            serde_json::from_str(r#"{"dpdk":false,"cpus":[0],"polling":"busy","fails_closed":true}"#)
                .unwrap();
        assert_eq!(
            (options.polling, options.on_exit(), options.metrics),
            (Some(Polling::Busy), Some(OnExit::Closed), None)
        );
    }
}
