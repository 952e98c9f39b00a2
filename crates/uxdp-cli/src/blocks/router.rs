//! A network namespace with routes, in which `bpf_fib_lookup` is timed.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use uxdp::{Error, Result};

const DEVICES: &str = "link add out type veth peer name gateway
link set out up
link set gateway up
address add 192.0.2.1/24 dev out
neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev out
";

fn enter(addresses: &[Ipv4Addr]) -> io::Result<()> {
    uxdp_core::netlink::enter_new_namespace()?;
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    let routes: String =
        addresses.iter().map(|address| format!("route replace {address} via 192.0.2.2\n")).collect();
    let mut ip = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    ip.stdin.take().map(|mut input| input.write_all([DEVICES, &routes].concat().as_bytes())).transpose()?;
    ip.wait()?.success().then_some(()).ok_or_else(|| io::Error::other("`ip` failed"))
}

/// Runs `task` on a thread in a new namespace, which forwards to each of `addresses` by a route of its own.
pub fn inside<T: Send>(addresses: Vec<Ipv4Addr>, task: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let failed = Error::system("make a network namespace with routes, using `ip`");
    let outcome = std::thread::scope(|scope| scope.spawn(|| enter(&addresses).map(|()| task())).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failed)?
}
