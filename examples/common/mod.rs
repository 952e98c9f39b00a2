//! The switch between uxdp and a kernel socket, which the two servers share.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, ValueEnum};
use uxdp::{AfXdp, Engine, Object, UdpSocket, Workers, ZeroCopy};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Backend {
    /// The XDP program runs in uxdp, on AF_XDP
    Uxdp,
    /// The XDP program runs in uxdp, on DPDK
    #[cfg(feature = "dpdk")]
    Dpdk,
    /// The XDP program stays in the kernel, and feeds the same sockets
    KernelXdp,
    /// An ordinary UDP socket
    Kernel,
}

#[derive(Args)]
pub struct Network {
    /// What carries the datagrams
    #[arg(long, default_value = "uxdp")]
    pub backend: Backend,
    /// The address to serve
    #[arg(long, default_value = "[::]:4433")]
    pub listen: SocketAddr,
    /// The interface, unless the backend is the kernel. Without one DPDK takes its own ports
    #[arg(long)]
    iface: Option<String>,
    /// Have AF_XDP copy frames, even if the driver has zero-copy
    #[arg(long)]
    copy_mode: bool,
    /// The object of examples/xdp/gateway.c
    #[arg(long, default_value = "target/xdp/gateway.o")]
    object: PathBuf,
}

impl Network {
    /// A socket for each of the interface's queues. The `uxdp` command knows them as `name`.
    fn open(&self, name: &str) -> anyhow::Result<(Workers, Vec<UdpSocket>)> {
        let mut object = Object::open(&self.object)?;
        object.set_global("port", self.listen.port())?;
        if self.backend == Backend::KernelXdp {
            object.set_engine(Engine::Kernel);
        }
        let program = object.load()?.program("gateway")?;
        let attachment = match self.backend {
            #[cfg(feature = "dpdk")]
            Backend::Dpdk => program.attach(self.iface.iter().fold(uxdp::Dpdk::new(), uxdp::Dpdk::interface)),
            _ => {
                let device = AfXdp::new(self.iface.as_ref().context("this backend needs --iface")?);
                program.attach(device.zero_copy(if self.copy_mode { ZeroCopy::Off } else { ZeroCopy::Auto }))
            }
        };
        let (mut workers, sockets) = attachment.start_sockets("xsks")?;
        let sockets = UdpSocket::bind(sockets, self.listen)?;
        workers.listen(name)?;
        Ok((workers, sockets))
    }

    /// Runs `serve` for each socket on a thread of its own, until `uxdp stop`.
    pub fn serve_each(
        &self,
        name: &str,
        serve: impl Fn(UdpSocket) -> anyhow::Result<()> + Sync,
    ) -> anyhow::Result<()> {
        let (_workers, sockets) = self.open(name)?;
        eprintln!("serving {} on {} queues", self.listen, sockets.len());
        let serve =
            |socket: UdpSocket| socket.socket().pin_thread().map_err(Into::into).and_then(|()| serve(socket));
        std::thread::scope(|scope| {
            let threads: Vec<_> = sockets.into_iter().map(|socket| scope.spawn(|| serve(socket))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("no server panics"))
        })
    }
}
