//! Takes an interface's frames from the kernel, and hands back those that are passed.
//!
//! Attaching a program can change a device's queues and offloads. So the program goes on first, and
//! only then are the queues read and the ports opened.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use uxdp_core::Packet;
use uxdp_core::kernel::KernelProgram;
use uxdp_core::netlink::Error;

use super::driver::{Driver, Unstripped};
use super::hook::{self, Hold, Present};
use super::host::{Host, Past};
use super::monitor::{Monitor, Subject};
use super::proxy::{Proxy, Reader};
use super::steering::{MAX_QUEUES, Prefix, Steering, Target, can_ask};
use super::survey::{Nic, Purpose, Survey};
use super::{Buffers, Interface, Netlink, PROXY_QUEUE, Tap, hints};
use crate::link::Link;
use crate::vlan::Tags;
use crate::{Bond, Counters, Needs, OnExit, Policy, PortError, Wiring, XdpMode, ZeroCopy};

/// How an XDP program of the caller's must steer frames to the ports.
pub enum Route {
    /// To the socket of their queue. Each list comes with the index of the interface that it is for.
    Sockets(Vec<(u32, Vec<OwnedFd>)>),
    /// Out through the device with this index.
    Redirect(u32),
    /// Not at all: on these interfaces it must pass them, and a filter takes them.
    Pass(Vec<u32>),
}

impl Route {
    /// Each interface that has ports, how many it has, and how many frames can wait for one of them.
    pub fn queues(&self, ifindex: u32) -> Vec<(u32, u32, u32)> {
        let Self::Sockets(members) = self else { return vec![(ifindex, 1, PROXY_QUEUE)] };
        let counted = members.iter().map(|(member, sockets)| (*member, sockets.len() as u32));
        counted.map(|(member, count)| (member, count, Buffers::new(count, 0).ring)).collect()
    }
}

/// An interface whose queues get ports: the one that was taken over, or a slave of that bond.
pub struct Member {
    pub interface: Interface,
    pub driver: Driver,
    pub link: Arc<Link>,
    pub tags: Tags,
    /// How many receive queues it has had at most.
    known_queues: AtomicU32,
    host: Host,
    _unstripped: Option<Unstripped>,
}

pub struct Takeover {
    pub interface: Interface,
    pub policy: Policy,
    pub is_generic: bool,
    pub members: Vec<Member>,
    /// Where frames are read, if AF_XDP sockets would not get them right, and why they would not.
    pub proxy: Option<(Proxy, String)>,
    /// Whether sent frames get their stripped tags back, as behind the kernel's generic XDP.
    pub keeps_tags: bool,
    /// Whether frames come behind their [receive hints](hints).
    pub has_hints: bool,
    netlink: Netlink,
    /// The lock on the interface, until its member takes it.
    lock: Option<Host>,
    bond: Option<Bond>,
    steering: Option<Arc<Steering>>,
    hold: Option<Hold>,
    /// Whether a tc filter takes the frames, behind a program of the caller's that passes them.
    is_diverted: bool,
    /// What holds that filter, if it ends with the process.
    filter_link: Mutex<Option<OwnedFd>>,
    monitor: OnceLock<Arc<Monitor>>,
    /// Whether an earlier process had left it closed, as a start that fails must leave it too.
    was_closed: bool,
    has_failed: AtomicBool,
    is_released: AtomicBool,
    /// Whether an orderly stop is to leave it closed.
    is_left_closed: AtomicBool,
}

impl Takeover {
    /// Locks the interface. Frames still go where they did.
    fn claim(interface: &Interface, policy: &Policy) -> Result<(Self, Survey), PortError> {
        let (lock, netlink) = (Host::lock(interface)?, Netlink::new()?);
        let survey = Survey::new(&netlink, interface.index)?;
        let takeover = Self {
            interface: survey.own.interface.clone(),
            policy: policy.clone(),
            is_generic: false,
            members: Vec::new(),
            proxy: None,
            keeps_tags: false,
            has_hints: false,
            netlink,
            lock: Some(lock),
            bond: None,
            steering: None,
            hold: None,
            is_diverted: false,
            filter_link: None.into(),
            monitor: OnceLock::new(),
            was_closed: false,
            has_failed: false.into(),
            is_released: false.into(),
            is_left_closed: false.into(),
        };
        Ok((takeover, survey))
    }

    /// Attaches a steering program. It takes no frame until the ports are [served](Self::serve).
    pub fn with_steering(
        interface: &Interface,
        policy: &Policy,
        needs: Needs,
        is_dpdk: bool,
    ) -> Result<Self, PortError> {
        let (mut this, survey) = Self::claim(interface, policy)?;
        let purpose = Purpose { fragments: needs.fragments, owns_steering: true, is_dpdk };
        let obstacle = survey.obstacle(false, purpose);
        this.choose_hook(obstacle.as_deref(), |this, is_generic| {
            if let Some(why) = survey.obstacle(is_generic, purpose) {
                this.make_proxy(obstacle.clone().unwrap_or(why), is_dpdk, true)?;
            }
            let members = survey.members(is_generic);
            let indices: Vec<_> = members.iter().map(|member| member.interface.index).collect();
            let prefix = match members {
                [only] if this.proxy.is_none() => Prefix {
                    tag: survey.tags(only, is_generic, purpose) == Tags::Prefixed,
                    hints: needs.hints
                        && !is_dpdk
                        && survey.can_prefix(only, is_generic, purpose)
                        && can_ask(indices[0], hints::ask),
                },
                _ => Prefix::default(),
            };
            let target = match this.entry() {
                Some(entry) => Target::Proxy(entry),
                None if prefix != Prefix::default() => Target::SocketsWithPrefix(indices[0], prefix),
                None => Target::Sockets(&indices),
            };
            this.has_hints = prefix.hints;
            let steering = Steering::load(this.policy.steer.as_ref(), target, !this.was_closed);
            let steering = Arc::new(steering.map_err(|error| this.unattached(error))?);
            this.steering = Some(steering.clone());
            this.attach(&steering.program, is_generic, this.policy.on_exit)
        })?;
        if needs.hints && !this.has_hints {
            log::warn!(
                "{interface}: the receive metadata kfuncs return EOPNOTSUPP; they need AF_XDP on the native hook of a single device, and Linux 6.3"
            );
        }
        // Where only an obstacle keeps uxdp off the native hook, a program in the kernel would be on it.
        let would_be_native =
            obstacle.is_some() && survey.has_native_hook() && policy.xdp_mode != XdpMode::Generic;
        this.keeps_tags = this.is_generic && !would_be_native;
        this.add_members(&survey, Some(purpose), needs).map(|()| this)
    }

    /// Attaches a program of the user's, which sends what it chooses to the sockets.
    pub fn behind(
        interface: &Interface,
        policy: &Policy,
        needs: Needs,
        program: &KernelProgram,
    ) -> Result<Self, PortError> {
        let (mut this, survey) = Self::claim(interface, policy)?;
        let obstacle = interface.bond.map(|_| "an XSKMAP cannot tell the queues of a bond's slaves apart");
        this.choose_hook(obstacle, |this, is_generic| this.attach(program, is_generic, OnExit::Open))?;
        this.add_members(&survey, None, needs).map(|()| this)
    }

    /// Attaches a steering program of the caller's, which stays after this returns.
    pub fn attach_lasting(
        interface: &Interface,
        policy: &Policy,
        program: &KernelProgram,
        fragments: bool,
    ) -> Result<(), PortError> {
        let (mut this, survey) = Self::claim(interface, policy)?;
        let obstacle = survey.obstacle(false, Purpose { fragments, owns_steering: false, is_dpdk: false });
        this.choose_hook(obstacle.as_deref(), |this, is_generic| {
            this.attach(program, is_generic, OnExit::Closed)
        })?;
        this.hold = None;
        Ok(())
    }

    /// Takes an interface whose steering program is the caller's, and is attached already.
    pub fn attached(
        interface: &Interface,
        policy: &Policy,
        needs: Needs,
        is_dpdk: bool,
    ) -> Result<Self, PortError> {
        let (mut this, survey) = Self::claim(interface, policy)?;
        let is_generic = this.interface.program.is_some_and(|program| program.is_generic);
        if policy.xdp_mode == if is_generic { XdpMode::Native } else { XdpMode::Generic } {
            let [found, wanted] = if is_generic { ["generic", "native"] } else { ["native", "generic"] };
            let why = format!(
                "its program was attached in {found} mode; attach it in {wanted} mode, or leave out --xdp-mode"
            );
            return Err(PortError::because(format!("serve {interface} in {wanted} mode"), why));
        }
        (this.is_generic, this.keeps_tags) = (is_generic, is_generic);
        let purpose = Purpose { fragments: needs.fragments, owns_steering: false, is_dpdk };
        let own_program =
            is_dpdk.then(|| "DPDK's AF_XDP driver would want a program of its own there".into());
        if let Some(why) = own_program.or_else(|| survey.obstacle(is_generic, purpose)) {
            // A native program cannot redirect to a proxy, so it passes the frames to a filter.
            if !is_generic && (policy.on_exit == OnExit::Kernel || policy.steer.is_some()) {
                let flag = if policy.steer.is_some() { "--steer" } else { "the kernel as the fallback" };
                let why = format!("{why}, so it needs a proxy device; attach its program in generic mode");
                return Err(PortError::because(format!("serve {interface} in native mode with {flag}"), why));
            }
            this.make_proxy(why, is_dpdk, is_generic)?;
            this.is_diverted = !is_generic;
        }
        this.add_members(&survey, Some(purpose), needs).map(|()| this)
    }

    fn unattached(&self, error: impl Into<std::io::Error>) -> PortError {
        PortError::system(format!("attach to {}", self.interface), error)
    }

    /// The outer error ends the start, and the inner is the hook's refusal.
    fn attach(
        &mut self,
        program: &KernelProgram,
        is_generic: bool,
        on_exit: OnExit,
    ) -> Result<Result<(), Error>, PortError> {
        let old = Present::on(&self.netlink, self.interface.index)?;
        let hold = hook::attach(&self.netlink, self.interface.index, (program, is_generic), old, on_exit);
        Ok(hold.map(|hold| (self.hold, self.is_generic) = (Some(hold), is_generic)))
    }

    /// Has `attach` try the driver's hook and then the generic one, as far as the policy allows.
    fn choose_hook(
        &mut self,
        obstacle: Option<&str>,
        attach: impl Fn(&mut Self, bool) -> Result<Result<(), Error>, PortError>,
    ) -> Result<(), PortError> {
        let (interface, present) =
            (self.interface.clone(), Present::on(&self.netlink, self.interface.index)?);
        if present.as_ref().is_some_and(|present| !present.is_left_over()) {
            return Err(hook::occupied(&interface));
        }
        self.was_closed = present.as_ref().is_some_and(Present::is_steering);
        // To try the other hook, an interface that is closed would have to be opened.
        let stays_generic = self.was_closed && present.is_some_and(|present| present.is_generic);
        let refusal = match (self.policy.xdp_mode, obstacle) {
            (XdpMode::Generic, _) => None,
            (XdpMode::Auto, _) if stays_generic && self.policy.on_exit == OnExit::Closed => None,
            (_, Some(why)) => Some(why.into()),
            (_, None) => match attach(self, false)? {
                Ok(()) => return Ok(()),
                Err(error) if hook::is_final(&error) => return Err(self.unattached(error)),
                Err(error) => {
                    Some(format!("the driver answers {error}; {}", hook::remedy(&interface, &error)))
                }
            },
        };
        match refusal {
            Some(why) if self.policy.xdp_mode == XdpMode::Native => {
                return Err(PortError::because(format!("attach to {interface} in native mode"), why));
            }
            Some(why) if self.policy.zero_copy == ZeroCopy::On => {
                return Err(PortError::because(
                    format!("get zero-copy on {interface}, which needs native XDP"),
                    why,
                ));
            }
            Some(why) => log::warn!("{interface}: using generic XDP, which is slower than native: {why}"),
            None => {}
        }
        attach(self, true)?.map_err(|error| self.unattached(error))
    }

    fn make_proxy(&mut self, why: String, is_dpdk: bool, has_entry: bool) -> Result<(), PortError> {
        let (interface, reader) =
            (&self.interface, if is_dpdk { Reader::PacketSocket } else { Reader::Descriptor });
        let proxy = Proxy::new(&self.netlink, interface, reader, has_entry).map_err(|error| {
            let remedy = "it needs /dev/net/tun and `modprobe -a macvlan sch_ingress cls_bpf`";
            PortError::because(
                format!("take over {interface}"),
                format!("{why}, and a proxy device fails ({error}); {remedy}"),
            )
        })?;
        self.proxy = Some((proxy, why));
        Ok(())
    }

    /// Prepares each interface that frames arrive on. Without a `purpose` the program is in the kernel, and has seen them.
    fn add_members(
        &mut self,
        survey: &Survey,
        purpose: Option<Purpose>,
        needs: Needs,
    ) -> Result<(), PortError> {
        let on_slaves = survey.is_on_slaves(self.is_generic) && self.proxy.is_none();
        self.bond = on_slaves.then(|| Bond::new(self.interface.index));
        for nic in if on_slaves { &survey.slaves[..] } else { std::slice::from_ref(&survey.own) } {
            let mut interface = self.netlink.interface(nic.interface.index)?;
            // The pairs of queues that virtio adds for a program receive, but do not send for sockets.
            let before = if survey.own.interface.program.is_some() {
                interface.usable_transmit_queues()
            } else {
                Some(nic.interface.queues.transmit)
            };
            interface.queues.transmit = interface.queues.transmit.min(before.unwrap_or(u32::MAX));
            if interface.queues.receive > MAX_QUEUES {
                let why =
                    format!("it has more than {MAX_QUEUES} queues; lower their number with `ethtool -L`");
                return Err(PortError::because(format!("take over {interface}"), why));
            }
            let tags = match purpose {
                // A filter finds every tag beside its frame, also one that the XDP hook saw in it.
                _ if self.proxy.is_some() => Tags::Enveloped {
                    is_shown: self.is_diverted && !survey.members(false).iter().any(Nic::strips_tags),
                },
                Some(purpose) => survey.tags(nic, self.is_generic, purpose),
                None => Tags::Absent,
            };
            if tags == Tags::Absent && interface.is_kind("veth") && self.steering.is_some() {
                log::warn!(
                    "{interface}: uxdp cannot ask this veth for stripped VLAN tags; if its peer gets a bridge or a VLAN device, restart uxdp"
                );
            }
            if matches!(tags, Tags::Unstripped { .. }) && self.policy.on_exit == OnExit::Kernel {
                let why = format!(
                    "it strips VLAN tags, which AF_XDP would lose; run `ethtool -K {interface} rxvlan off`, and the program sees them on both sides"
                );
                return Err(PortError::because(
                    format!("serve {interface} with the kernel as the fallback"),
                    why,
                ));
            }
            let host = self.lock.take_if(|_| !on_slaves).map_or_else(|| Host::lock(&interface), Ok)?;
            self.open_host(&host, &interface, needs)?;
            let unstripped =
                matches!(tags, Tags::Unstripped { .. }).then(|| Unstripped::new(&interface, &nic.driver));
            let (driver, link) = (nic.driver.clone(), Arc::default());
            self.members.push(Member {
                known_queues: interface.queues.receive.into(),
                interface,
                driver,
                link,
                tags,
                host,
                _unstripped: unstripped.transpose()?,
            });
        }
        if self.interface.is_jumbo() && !needs.fragments && self.reader() != Some(Reader::Descriptor) {
            log::warn!(
                "{} has an MTU of {}, but only a program in an `xdp.frags` section takes frames of more than 3,520 bytes",
                self.interface,
                self.interface.mtu
            );
        }
        Ok(())
    }

    fn open_host(&self, host: &Host, member: &Interface, needs: Needs) -> Result<(), PortError> {
        let past = match (self.is_diverted, self.is_generic) {
            (true, _) => Past::Filter,
            (false, true) => Past::GenericHook,
            (false, false) => Past::Driver,
        };
        let Err(why) = host.open(&self.netlink, member, past) else { return Ok(()) };
        let is_used =
            self.netlink.has_upper(member) || self.netlink.has_address(member.index).unwrap_or(true);
        if needs.may_pass && is_used {
            let action = format!(
                "take over {}, because the host uses it and would get no passed frame",
                self.interface
            );
            return Err(PortError::because(action, why));
        } else if needs.may_pass {
            log::warn!("{member}: passed frames will be lost, because {why}");
        }
        Ok(())
    }

    /// The device that a generic XDP program must redirect to, if frames come through a proxy.
    fn entry(&self) -> Option<u32> {
        self.proxy.as_ref()?.0.entry
    }

    pub fn route_to_proxy(&self) -> Route {
        // On a bond a native program runs for each slave.
        let hooked =
            || self.netlink.members(self.interface.clone()).iter().map(|member| member.index).collect();
        self.entry().map_or_else(|| Route::Pass(hooked()), Route::Redirect)
    }

    fn reader(&self) -> Option<Reader> {
        self.proxy.as_ref().map(|(proxy, _)| proxy.reader)
    }

    /// Takes the steering program off while `task` has DPDK attach one of its own, which it then replaces.
    pub fn aside<T>(&mut self, task: impl FnOnce() -> Result<T, PortError>) -> Result<T, PortError> {
        let Some(steering) = self.steering.clone() else { return task() };
        self.detach();
        let outcome = task();
        if let Some(Present { id, .. }) = Present::on(&self.netlink, self.interface.index)? {
            // libxdp pins its dispatcher's parts. Where it has none, there is nothing to remove.
            let root = std::env::var("LIBXDP_BPFFS").unwrap_or("/sys/fs/bpf".into());
            _ = std::fs::remove_dir_all(format!("{root}/xdp/dispatch-{}-{id}", self.interface.index));
        }
        self.attach(&steering.program, self.is_generic, self.policy.on_exit)?
            .map_err(|error| self.unattached(error))?;
        outcome
    }

    /// Starts to take the frames. Each socket comes with its member's place and its queue.
    pub fn serve(
        &self,
        sockets: impl IntoIterator<Item = (usize, u32, impl AsFd)>,
        is_dpdk: bool,
    ) -> Result<(), PortError> {
        let monitor = Monitor::start(Subject {
            interface: self.interface.clone(),
            members: self
                .members
                .iter()
                .map(|member| (member.interface.clone(), member.link.clone()))
                .collect(),
            bond: self.bond.clone(),
            steering: self.steering.clone(),
            proxy: self
                .proxy
                .iter()
                .find(|(proxy, _)| proxy.reader == Reader::Descriptor)
                .map(|(proxy, _)| proxy.tap.interface.index),
            has_sockets: self.proxy.is_none(),
            is_dpdk,
        })?;
        self.monitor.get_or_init(|| monitor);
        let start = || {
            if let Some(steering) = &self.steering {
                sockets
                    .into_iter()
                    .try_for_each(|(member, queue, socket)| steering.connect(member, queue, socket))?;
                steering.close()?;
            }
            match self.proxy.as_ref().filter(|_| self.is_diverted) {
                Some((proxy, _)) => {
                    let link = self.netlink.divert(
                        self.interface.index,
                        proxy.tap.interface.index,
                        self.policy.on_exit,
                    )?;
                    *self.filter_link.lock().unwrap_or_else(PoisonError::into_inner) = link;
                }
                // A process that has died may have left its filter.
                None => self.netlink.clear_filter(self.interface.index),
            }
            std::io::Result::Ok(())
        };
        start().map_err(|error| self.unattached(error))
    }

    pub fn wiring(&self, member: usize) -> Wiring {
        let Member { link, tags, .. } = &self.members[member];
        let keeps_tags = self.keeps_tags && *tags != Tags::Absent;
        let read_hints = self.has_hints.then_some(hints::read as _);
        Wiring { bond: self.bond.clone(), keeps_tags, read_hints, ..Wiring::new(link.clone()) }
    }

    /// A member as it is now, and the queues that it has gained since the last call, if this process steers them.
    pub fn take_new_queues(&self, member: usize) -> Option<(Interface, std::ops::Range<u32>)> {
        self.steering.as_ref().filter(|_| self.proxy.is_none() && !self.is_released.load(Relaxed))?;
        let now = self.monitor.get()?.member(member);
        let count = now.queues.receive.min(MAX_QUEUES);
        let known = self.members[member].known_queues.fetch_max(count, Relaxed);
        (known < count).then_some((now, known..count))
    }

    /// Has the frames of a new queue go to a socket.
    pub fn connect(&self, member: usize, queue: u32, socket: impl AsFd) -> Result<(), PortError> {
        let connected =
            self.steering.as_ref().map_or(Ok(()), |steering| steering.connect(member, queue, socket));
        connected.map_err(|error| self.unattached(error))
    }

    /// Gives the host frames that came in through a member, and counts them.
    pub fn pass(&self, member: usize, packets: &[Packet<'_>], counters: &Counters) {
        let Member { link, host, .. } = &self.members[member];
        // The kernel, too, runs no GRO on an interface that has a generic program.
        let merges = !self.is_generic && link.has_gro.load(Relaxed);
        Tap::pass(host.tap().filter(|_| link.wire_limit() > 0), packets, merges, counters);
    }

    /// Counts what a member has lost before its sockets. It is an error once the interface is gone.
    pub fn tend(&self, member: usize, counters: &Counters) -> Result<(), PortError> {
        self.members[member].link.count_lost(counters);
        self.monitor.get().map_or(Ok(()), |monitor| monitor.check())
    }

    /// Counts the last losses, for which the monitor's next round would be too late.
    pub fn finish(&self, counters: &Counters) {
        if let Some(monitor) = self.monitor.get() {
            monitor.refresh();
        }
        self.members.iter().for_each(|member| member.link.count_lost(counters));
    }

    /// Makes what follows count as a crash.
    pub fn fail(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Says what the stop that follows is to leave.
    pub fn leave(&self, how: OnExit) {
        self.is_left_closed.store(how == OnExit::Closed && self.steering.is_some(), Relaxed);
    }

    fn stays_closed(&self) -> bool {
        let has_failed_closed = self.policy.on_exit == OnExit::Closed && self.has_failed.load(Relaxed);
        (has_failed_closed || self.is_left_closed.load(Relaxed)) && !self.is_released.load(Relaxed)
    }

    /// Leaves new frames to the kernel, unless the interface is to stay closed after a failure. The
    /// program stays on: taking it off resets many NICs, which would lose the frames still to be sent.
    pub fn release(&self) {
        if self.stays_closed() || self.is_released.swap(true, Relaxed) {
            return;
        }
        let queues = self.members.iter().map(|member| member.known_queues.load(Relaxed));
        if let Some(Err(error)) = self.steering.as_ref().map(|steering| steering.open(queues)) {
            log::warn!("{}: the kernel gets its traffic only when uxdp ends: {error}", self.interface);
        }
        if self.is_diverted
            && self.filter_link.lock().unwrap_or_else(PoisonError::into_inner).take().is_none()
        {
            self.netlink.clear_filter(self.interface.index);
        }
    }

    /// Releases it without having been asked to stop. After an orderly stop nothing is left to do.
    pub fn abandon(&self) {
        self.has_failed.fetch_or(self.was_closed, Relaxed);
        self.release();
    }

    /// Puts the steering program on the hook by netlink, or takes it off. Either fails if it has been done.
    fn set_attached(&self, is_wanted: bool) {
        let program = self.steering.as_ref().map(|steering| steering.program.as_fd());
        let programs = if is_wanted { [None, program] } else { [program, None] };
        _ = self.netlink.swap_program(self.interface.index, self.is_generic, programs);
    }

    /// Makes the steering program outlast the process. A link must go first, so a filter drops the frames in between.
    fn outlast(&mut self) {
        let _meanwhile =
            matches!(self.hold, Some(Hold::Link(_))).then(|| self.netlink.block(self.interface.index));
        self.hold = None;
        // DPDK, too, takes any program off as its device ends.
        self.set_attached(true);
    }

    fn detach(&mut self) {
        if let Some(Hold::Netlink) = self.hold.take() {
            self.set_attached(false);
        }
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        self.abandon();
        // So that the link's reset is not reported.
        self.monitor.take();
        if !self.stays_closed() {
            self.detach();
        } else if self.hold.is_some() {
            self.outlast();
        }
    }
}
