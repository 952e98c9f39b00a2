//! What `uxdp run --iface` would come to on an interface.

use uxdp_io::{Forecast, Occupant, Stripping};

use super::{Check, locked_memory_limit};

fn plural(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn overview(name: &str, forecast: &Forecast) -> Check {
    let (link, cpus) = (&forecast.interface, std::thread::available_parallelism().map_or(1, Into::into));
    let slaves = if forecast.slaves.is_empty() {
        String::new()
    } else {
        format!(" on {}", forecast.slaves.join(", "))
    };
    let has_queues = forecast.slaves.first().map_or(name, String::as_str);
    Check::new("interface", format!("{name}: {}{slaves}, MTU {}", plural(forecast.queues, "queue"), link.mtu))
        .fail_if(!link.is_up(), format!("it is down: ip link set dev {name} up"))
        .warn_if(
            forecast.queues as usize > cpus,
            format!(
                "workers would share its queues; for one each: ethtool -L {has_queues} combined {}",
                (cpus / forecast.slaves.len().max(1)).max(1)
            ),
        )
        .warn_if(
            link.is_jumbo() && forecast.generic_because.is_none(),
            "frames over 3,520 bytes need a program in an `xdp.frags` section, or a lower MTU",
        )
}

fn program(name: &str, forecast: &Forecast) -> Check {
    let check = |found: &str| Check::new("program", format!("{name}: {found}"));
    let remove = format!("`ip link set dev {name} xdp off`");
    match &forecast.occupant {
        None => check("none"),
        Some(Occupant::Running) => check("uxdp's, which a running instance serves"),
        Some(Occupant::Served) => check("one that an instance of `uxdp exec` serves"),
        Some(Occupant::Closed) => check("uxdp's, left by an instance that has died").warn_if(
            true,
            format!("its traffic is dropped; start uxdp again, or give it to the kernel with {remove}"),
        ),
        Some(Occupant::Other(program)) => check(
            &program.as_ref().map_or("another's".into(), |own| format!("`{own}`")),
        )
        .warn_if(
            true,
            format!(
                "it has an XDP program; take that over with `uxdp run --adopt`, or discard it with {remove}"
            ),
        ),
    }
}

fn hook(name: &str, forecast: &Forecast) -> Check {
    let driver = forecast.interface.driver_name().map_or(String::new(), |driver| format!(" ({driver})"));
    let found = if forecast.generic_because.is_some() { "generic" } else { "native" };
    let proxy = if forecast.proxy_because.is_some() { ", through a proxy device" } else { "" };
    Check::new("hook", format!("{name}: {found} XDP{driver}{proxy}")).warn_if(
        forecast.generic_because.is_some(),
        format!(
            "that is slower than native XDP, and is used because {}",
            forecast.generic_because.as_deref().unwrap_or_default()
        ),
    )
}

fn copy_mode(name: &str, forecast: &Forecast) -> Check {
    let check = |found: &str| Check::new("zero-copy", format!("{name}: {found}"));
    match forecast.zero_copy {
        Some(true) if forecast.interface.driver_name().as_deref() == Some("virtio_net") => {
            check("yes, if the device has iommu_platform=on")
        }
        Some(true) => check("yes"),
        Some(false) => check("no, the kernel copies each frame"),
        None => check("this kernel does not tell; `uxdp run` logs the mode that it gets"),
    }
}

fn offloads(name: &str, forecast: &Forecast) -> Check {
    let tags = match forecast.stripping {
        Stripping::None => "it strips no VLAN tags",
        Stripping::Carried => "stripped VLAN tags are carried along",
        Stripping::TurnedOff => "rxvlan is turned off while uxdp runs, which may reset the link",
        Stripping::Unknown => "uxdp cannot ask it for stripped VLAN tags",
    };
    let merged = forecast
        .proxy_because
        .as_ref()
        .map_or(String::new(), |why| format!("; {why}, so a proxy receives them"));
    Check::new("offloads", format!("{name}: {tags}{merged}")).warn_if(
        forecast.stripping == Stripping::Unknown,
        "give its peer any bridge or VLAN device before uxdp starts, or use Linux 6.8 or later",
    )
}

fn memory(name: &str, forecast: &Forecast) -> Check {
    let megabytes = forecast.locked_bytes.div_ceil(1 << 20);
    Check::new("memory", format!("{name}: its buffers lock {megabytes} MB")).fail_if(
        locked_memory_limit().is_some_and(|limit| limit < forecast.locked_bytes),
        format!(
            "that is over the limit; run `ulimit -l {}`, or give the process CAP_IPC_LOCK",
            (megabytes + 1) << 10
        ),
    )
}

pub fn checks(name: &str) -> Vec<Check> {
    match Forecast::new(name) {
        Ok(forecast) => {
            [overview, program, hook, copy_mode, offloads, memory].map(|check| check(name, &forecast)).into()
        }
        Err(error) => vec![Check::new("interface", name).fail_if(true, error.to_string())],
    }
}
