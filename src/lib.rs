//! Run unmodified, kernel-verified XDP programs in userspace: on AF_XDP, on DPDK, on a capture, or
//! on packets of your own.
//!
//! ```no_run
//! use uxdp::{Action, Object};
//!
//! let mut object = Object::open("filter.bpf.o")?; // parses only
//! object.set_global("dns_port", 53u16)?;
//! let loaded = object.load()?; // verifies, makes maps, compiles
//!
//! let blocked = loaded.hash_map::<[u8; 4], u8>("blocked")?;
//! blocked.insert(&[192, 0, 2, 7], &1)?;
//!
//! let mut runner = loaded.program("filter")?.runner()?; // one for each thread
//! let mut packet = vec![0; 64];
//! assert_eq!(runner.run(&mut packet), Action::Pass);
//! # Ok::<(), uxdp::Error>(())
//! ```
//!
//! [`Program::attach`] starts workers on a device. Frames that the program redirects to an `XSKMAP`
//! reach your [handlers](Attachment::on_xsk), or your threads' [`Socket`]s and [`UdpSocket`]s.
//! [`compare`] runs a program in the kernel too.
//!
//! [`Engine::Checked`] needs neither privileges nor LLVM, which suits tests:
//!
//! ```
//! use uxdp::{Action, Engine, Object};
//! # let bytes = uxdp_testkit::clang::example("macswap");
//!
//! let loaded = Object::from_bytes(&bytes)?.set_engine(Engine::Checked).load()?;
//! let mut packet = [[1; 6], [2; 6], [0; 6]].concat();
//! assert_eq!(loaded.program("macswap")?.runner()?.run(&mut packet), Action::Tx);
//! assert_eq!(packet, [[2; 6], [1; 6], [0; 6]].concat());
//! # Ok::<(), uxdp::Error>(())
//! ```

#[cfg(feature = "tokio")]
mod asynchronous;
pub mod compare;
mod compiled;
#[doc(hidden)]
pub mod control;
mod engine;
mod error;
#[doc(hidden)]
pub mod hosting;
#[doc(hidden)]
pub mod inspect;
mod loaded;
mod look_ahead;
pub mod maps;
mod object;
mod pins;
mod program;
mod runner;
mod state;
mod succession;
mod udp;
mod wiretap;
mod workers;

#[cfg(feature = "tokio")]
pub use asynchronous::Async;
#[cfg(all(doctest, feature = "af-xdp"))]
#[doc = include_str!("../README.md")]
struct Readme;

#[doc(no_inline)]
pub use bytemuck::{Pod, Zeroable};
pub use error::{Error, Result};
pub use loaded::Loaded;
pub use object::{CompileFrom, Engine, Object, Optimisation};
pub use program::{CompiledFrom, Emit, Program};
pub use runner::Runner;
#[cfg(feature = "quinn")]
pub use udp::QuinnSocket;
pub use udp::{Datagram, Datagrams, Ecn, UdpSocket};
#[doc(hidden)]
pub use uxdp_core::Plain;
pub use uxdp_core::{Action, Burst, BurstBuffer, Misfit, Packet, Rejection, Tally};
#[cfg(feature = "af-xdp")]
pub use uxdp_io::AfXdp;
#[cfg(feature = "dpdk")]
pub use uxdp_io::Dpdk;
pub use uxdp_io::{
    Activity, Capture, CaptureWriter, Counters, Device, DropReason, Frames, Needs, OnExit, Polling, Port,
    PortError, Replay, Stats, Steer, SteerError, XdpMode, ZeroCopy,
};
pub use uxdp_vm::Fault;
pub use workers::{Attachment, Socket, WorkerHandle, Workers};
