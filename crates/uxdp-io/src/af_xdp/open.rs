//! Opens the ports of an interface that has been taken over, in the best mode that its driver has.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::proxied::Proxied;
use super::queue::Queue;
use super::socket::{Mode, Socket};
use super::umem::Umems;
use crate::kernel::{Buffers, CHUNK, Member, Route, Takeover, has_multi_buffer};
use crate::{Needs, Polling, Port, PortError, PortList, ZeroCopy};

/// The most descriptors of a frame that the kernel sends in copy mode.
const COPY_MODE_PARTS: usize = 17;

/// Why a driver refused zero-copy, and the remedy. A bind has no extended ACK, so this goes by the error number.
fn explain(member: &Member, errno: Errno) -> String {
    let (interface, has_some) = (&member.interface, member.driver.has_zero_copy == Some(true));
    match errno {
        Errno::OPNOTSUPP | Errno::INVAL if has_some && interface.is_jumbo() => {
            format!("the driver has no zero-copy for jumbo frames ({errno}); lower the MTU to 1500")
        }
        Errno::OPNOTSUPP if !has_some => "the driver has no zero-copy".into(),
        Errno::INVAL if interface.driver_name().as_deref() == Some("virtio_net") => {
            format!(
                "the driver refuses zero-copy ({errno}); give the device iommu_platform=on, and use Linux 6.13 or later"
            )
        }
        Errno::NOMEM | Errno::NOSPC => {
            format!(
                "the driver cannot map the buffers for zero-copy ({errno}); use fewer queues, or boot with iommu=pt"
            )
        }
        _ => format!("the driver refuses zero-copy ({errno}); the kernel's log may say why"),
    }
}

struct Opener<'a> {
    takeover: &'a Takeover,
    needs: Needs,
    umems: &'a Umems,
    /// How many receive queues have a transmit queue of their own.
    paired_queues: u32,
    /// Why some sockets are in copy mode.
    copies_because: Option<String>,
}

/// A socket that is to be made for one of a member's `queues`.
struct Wanted<'a> {
    member: &'a Member,
    queue: u32,
    queues: u32,
    buffers: Buffers,
    /// One with a UMEM of its own, which has failed to bind in another mode.
    unbound: Option<Socket>,
}

impl Opener<'_> {
    fn new_socket(
        &self,
        &Wanted { member, queue, queues, buffers, .. }: &Wanted<'_>,
    ) -> Result<Socket, PortError> {
        let (interface, action) =
            (&member.interface, format!("open an AF_XDP socket for {}", member.interface));
        let more = self.umems.needed_after(interface, queue);
        Socket::new(buffers, more, interface.numa_node(), self.needs.has_application).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::ENOBUFS) => {
                    let megabytes =
                        (u64::from(queues) * (buffers.bytes() + u64::from(more) * CHUNK)).div_ceil(1 << 20);
                    PortError::because(
                        action,
                        format!(
                            "its buffers of {megabytes} MB exceed the locked-memory limit; raise `ulimit -l`"
                        ),
                    )
                }
                _ => PortError::system(action, error),
            }
        })
    }

    /// A socket in exactly this mode, on another interface's UMEM if it can. The inner error is the driver's refusal.
    fn try_mode(&self, wanted: &mut Wanted<'_>, mode: Mode) -> Result<Result<Socket, Errno>, PortError> {
        let (interface, queue) = (&wanted.member.interface, wanted.queue);
        if let Some(socket) = self.umems.join(interface, queue, mode, wanted.buffers) {
            log::debug!("{interface}: queue {queue} shares its buffers with another interface's");
            return Ok(Ok(socket));
        }
        let mut socket = wanted.unbound.take().map_or_else(|| self.new_socket(wanted), Ok)?;
        if let Err(errno) = socket.bind(interface.index, queue, mode, None) {
            wanted.unbound = Some(socket);
            return Ok(Err(errno));
        }
        self.umems.offer(interface, queue, &socket);
        Ok(Ok(socket))
    }

    /// A socket in the best mode that the driver has.
    fn bind(&mut self, wanted: &mut Wanted<'_>) -> Result<Socket, PortError> {
        let Wanted { member, queue, .. } = *wanted;
        let (interface, is_forced) = (&member.interface, self.takeover.policy.zero_copy == ZeroCopy::On);
        let mode = |is_zero_copy, parts| Mode {
            is_zero_copy,
            parts: if interface.is_jumbo() && has_multi_buffer() { parts } else { 1 },
        };
        let failed = |errno| {
            let action = format!("open an AF_XDP socket on queue {queue} of {interface}");
            match errno {
                Errno::BUSY => PortError::because(action, "another socket has the queue; stop its owner"),
                _ => PortError::system(action, errno),
            }
        };
        // virtio adds queues for a program and removes them with it. It then keeps a zero-copy socket's
        // buffers after they are freed, which crashes the kernel at the next attach.
        let is_temporary = queue >= self.paired_queues;
        if is_temporary && is_forced {
            let why = format!(
                "its queue {queue} has no transmit queue of its own; use all queues with `ethtool -L {interface} combined N`"
            );
            return Err(PortError::because(format!("get zero-copy on {interface}"), why));
        } else if is_temporary && self.copies_because.is_none() {
            log::warn!(
                "{interface}: queue {queue} uses copy mode, because it has no transmit queue of its own"
            );
        } else if self.copies_because.is_none() {
            // A driver that has only single buffers must refuse jumbo frames, and not lose them.
            let mode = mode(true, member.driver.zero_copy_buffers.max(2) as usize);
            let is_futile = member.driver.has_zero_copy == Some(false);
            match if is_futile { Err(Errno::OPNOTSUPP) } else { self.try_mode(wanted, mode)? } {
                Ok(socket) => return Ok(socket),
                Err(errno @ (Errno::BUSY | Errno::NODEV)) => return Err(failed(errno)),
                Err(errno) if is_forced => {
                    return Err(PortError::because(
                        format!("get zero-copy on {interface}"),
                        explain(member, errno),
                    ));
                }
                Err(errno) if errno == Errno::OPNOTSUPP && member.driver.has_zero_copy != Some(true) => {
                    self.copies_because = Some(explain(member, errno));
                }
                Err(errno) => {
                    log::warn!("{interface}: using copy mode, which is slower: {}", explain(member, errno));
                    self.copies_because = Some("the driver refused zero-copy".into());
                }
            }
        }
        self.try_mode(wanted, mode(false, COPY_MODE_PARTS))?.map_err(failed)
    }

    fn sockets(&mut self, member: &Member) -> Result<Vec<Socket>, PortError> {
        let count = if self.takeover.proxy.is_some() { 1 } else { member.interface.queues.receive };
        (0..count).map(|queue| self.socket(member, queue, count)).collect()
    }

    /// A socket that is bound to one of a member's `queues`.
    fn socket(&mut self, member: &Member, queue: u32, queues: u32) -> Result<Socket, PortError> {
        let buffers = match self.takeover.proxy {
            Some(_) => Buffers::SENDER,
            None => member.driver.buffers(queues, self.copies_because.is_none()),
        };
        let mut socket = self.bind(&mut Wanted { member, queue, queues, buffers, unbound: None })?;
        if self.needs.polling == Polling::Busy && self.takeover.proxy.is_none() {
            socket.prefer_busy_polling();
        }
        Ok(socket)
    }
}

/// Opens the queues that a member has gained. The frames of one that cannot be opened stay dropped and counted.
pub fn open_new_queues(takeover: &Arc<Takeover>, member: usize, needs: Needs) -> PortList {
    let Some((now, new)) = takeover.take_new_queues(member) else { return PortList::new() };
    let (senders, umems) = (now.usable_transmit_queues().unwrap_or(0), Umems::default());
    let open = |queue| {
        let mut opener = Opener {
            takeover,
            needs,
            umems: &umems,
            paired_queues: senders,
            copies_because: without_zero_copy(takeover)?,
        };
        let socket = opener.socket(&takeover.members[member], queue, new.end)?;
        takeover.connect(member, queue, &socket)?;
        let mut port = Queue::new(takeover.clone(), member, queue, socket, needs);
        port.can_send = queue < senders;
        Ok::<Box<dyn Port>, PortError>(Box::new(port))
    };
    let warn = |error: &_| log::warn!("{error}; its frames are dropped until uxdp is restarted");
    let ports = new.clone().flat_map(|queue| open(queue).inspect_err(warn)).collect();
    log::info!("{now} now has {} queues", new.end);
    ports
}

/// Why zero-copy is not even tried.
fn without_zero_copy(takeover: &Takeover) -> Result<Option<String>, PortError> {
    let why = match (&takeover.proxy, takeover.is_generic) {
        (_, true) => "generic XDP has no zero-copy".into(),
        (Some((_, why)), _) => why.clone(),
        _ => return Ok((takeover.policy.zero_copy == ZeroCopy::Off).then(|| "as asked".into())),
    };
    match takeover.policy.zero_copy {
        ZeroCopy::On => Err(PortError::because(format!("get zero-copy on {}", takeover.interface), why)),
        _ => Ok(Some(why)),
    }
}

fn log_mode(takeover: &Takeover, queues: usize, copies_because: Option<String>) {
    let mut line = match copies_because {
        Some(why) if !takeover.is_generic && takeover.proxy.is_none() => format!("copy mode ({why})"),
        Some(_) => "copy mode".into(),
        None => "zero-copy mode".into(),
    };
    line += &format!(" on {queues} queue{}", if queues == 1 { "" } else { "s" });
    if takeover.members[0].interface.index != takeover.interface.index {
        let names: Vec<_> = takeover.members.iter().map(|member| member.interface.to_string()).collect();
        line += &format!(" of its slaves {}", names.join(", "));
    }
    if takeover.is_generic {
        line += ", behind generic XDP";
    }
    if let Some((proxy, why)) = &takeover.proxy {
        line += &format!("; it receives through {}, because {why}", proxy.tap.interface);
    }
    log::info!("{}: AF_XDP in {line}", takeover.interface);
}

/// Binds a socket to each queue, and starts to take the frames.
pub fn open(takeover: Takeover, needs: Needs, umems: &Umems) -> Result<(PortList, Route), PortError> {
    // A proxy's frames are in no UMEM, so its socket has nothing to hand over.
    let umems = &if takeover.proxy.is_some() { Umems::default() } else { umems.clone() };
    let (mut sockets, mut copies_because) = (Vec::new(), None);
    for member in &takeover.members {
        let mut opener = Opener {
            takeover: &takeover,
            needs,
            umems,
            paired_queues: member.interface.queues.transmit,
            copies_because: without_zero_copy(&takeover)?,
        };
        sockets.push(opener.sockets(member)?);
        copies_because = copies_because.or(opener.copies_because);
    }
    let failed = |error| PortError::system("open a socket", error);
    let (takeover, count) = (Arc::new(takeover), sockets.iter().map(Vec::len).sum());
    let (mut ports, mut descriptors) = (PortList::new(), Vec::new());
    for (member, sockets) in sockets.into_iter().enumerate() {
        let copies = sockets.iter().map(|socket| socket.as_fd().try_clone_to_owned());
        descriptors.push((
            takeover.members[member].interface.index,
            copies.collect::<Result<Vec<_>, _>>().map_err(failed)?,
        ));
        for (queue, socket) in (0..).zip(sockets) {
            let queue = Queue::new(takeover.clone(), member, queue, socket, needs);
            ports.push(match takeover.proxy {
                Some(_) => Box::new(Proxied::new(takeover.clone(), queue).map_err(failed)?),
                None => Box::new(queue),
            });
        }
    }
    let slots = descriptors.iter().enumerate().filter(|_| takeover.proxy.is_none());
    takeover.serve(
        slots.flat_map(|(member, (_, own))| (0..).zip(own).map(move |(queue, fd)| (member, queue, fd))),
        false,
    )?;
    log_mode(&takeover, count, copies_because);
    Ok((
        ports,
        if takeover.proxy.is_some() { takeover.route_to_proxy() } else { Route::Sockets(descriptors) },
    ))
}
