//! Ports that fail, and ports and programs that come and go.

use std::sync::Arc;

use uxdp::{Action, Device, DropReason, Needs, Polling, Port, Program};
use uxdp_dataplane::{Config, DataPlane, Scope};
use uxdp_testkit::eventually;
use uxdp_testkit::faulty::{Call, Faulty, Loopback};

use crate::checked;

fn program(body: &str) -> Program {
    checked(&format!("SEC(\"xdp\") int test(struct xdp_md *ctx) {{ {body} }}")).program("test").unwrap()
}

fn ports(port: impl Port + 'static) -> Vec<Box<dyn Port>> {
    Box::new(port).open(Needs::new(1, false, Polling::Sleep, false)).unwrap()
}

#[test]
fn any_failure_of_a_port_ends_the_run_with_its_error() {
    let program = program("return bpf_redirect(3 - ctx->ingress_ifindex, 0);");
    for (call, panics) in [Call::Receive, Call::Complete, Call::Flush, Call::Tend]
        .into_iter()
        .flat_map(|call| [(call, false), (call, true)])
    {
        let faulty = Faulty { port: Loopback::new(2, u64::MAX), call, successes: 2, panics };
        let mut workers = program.attach(Loopback::new(1, u64::MAX)).and(faulty).start().unwrap();
        assert!(workers.wait(std::time::Duration::from_secs(60)), "{call:?}");
        let error = workers.stop().unwrap_err().to_string();
        assert!(error.contains(if panics { "panicked" } else { "planted" }), "{call:?}: {error}");
        let stats = workers.stats();
        assert!(stats.packets > 0 && (panics || stats.sent == stats.packets), "{call:?}: {stats:?}");
    }
}

#[test]
fn interfaces_come_and_go_beside_a_port_that_keeps_failing() {
    let (sender, forwarder) = (program("return XDP_TX;"), program("return bpf_redirect(1, 0);"));
    let config = Config { may_grow: true, is_persistent: true, ..Config::default() };
    let dataplane = Arc::new(DataPlane::new(config, Scope::Interface(1), (&sender).into()).unwrap());
    let add = |interface, program: &Program, ports| {
        dataplane.install(Scope::Interface(interface), program.into()).unwrap();
        dataplane.add_ports(ports).and_then(|()| dataplane.start(|_| Vec::new())).unwrap();
    };
    let counts_become = |expected: [u64; 4]| {
        eventually(|| {
            let stats = dataplane.stats();
            [
                stats.count(Action::Tx),
                stats.count(Action::Redirect),
                stats.sent,
                stats.drops(DropReason::NoTarget),
            ] == expected
        })
    };
    add(
        9,
        &sender,
        ports(Faulty { port: Loopback::new(9, 1), call: Call::Receive, successes: 0, panics: false }),
    );
    add(1, &sender, ports(Loopback::new(1, 100)));
    add(2, &forwarder, ports(Loopback::new(2, 10)));
    counts_become([100, 10, 110, 0]);
    dataplane.remove_interface(1);
    add(3, &forwarder, ports(Loopback::new(3, 5)));
    counts_become([100, 15, 110, 5]);
    assert!(!dataplane.wait(std::time::Duration::ZERO), "it goes on after its ports have ended");
    dataplane.join().unwrap();
}
