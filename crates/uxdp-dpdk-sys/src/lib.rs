//! The few DPDK calls that `uxdp` makes. `shim.c` wraps those that are inline or take structures
//! that change between releases, and checks at build time the one layout that is repeated here.

#![allow(missing_docs)]

mod loading;

use std::ffi::{c_char, c_int, c_uint, c_void};

/// The size of a whole `struct rte_mbuf`.
pub const MBUF_SIZE: usize = 128;

/// The start of `struct rte_mbuf`.
#[repr(C)]
pub struct Mbuf {
    pub buf_addr: *mut u8,
    _iova: u64,
    pub data_off: u16,
    _refcnt: u16,
    pub nb_segs: u16,
    _port: u16,
    pub ol_flags: u64,
    pub packet_type: u32,
    pub pkt_len: u32,
    pub data_len: u16,
    pub vlan_tci: u16,
    pub rss_hash: u32,
    _tags: [u16; 3],
    pub buf_len: u16,
}

/// `struct rte_mempool`.
#[repr(C)]
pub struct Mempool {
    _opaque: [u8; 0],
}

/// `struct rte_device`.
#[repr(C)]
pub struct Device {
    _opaque: [u8; 0],
}

/// `struct uxdp_dpdk_info`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Info {
    pub driver: *const c_char,
    pub device: *mut Device,
    pub if_index: u32,
    pub max_frame: u32,
    pub min_mtu: u16,
    pub max_mtu: u16,
    pub max_queues: u16,
    pub has_rss: bool,
    pub can_scatter: bool,
    pub can_checksum: bool,
    pub mac: [u8; 6],
    pub name: [u8; 64],
}

impl Info {
    pub const EMPTY: Self = Self {
        driver: c"".as_ptr(),
        device: std::ptr::null_mut(),
        if_index: 0,
        max_frame: 0,
        min_mtu: 0,
        max_mtu: 0,
        max_queues: 1,
        has_rss: false,
        can_scatter: false,
        can_checksum: false,
        mac: [0; 6],
        name: [0; 64],
    };
}

/// The bits that [`uxdp_dpdk_watch`] sets.
pub const EVENT_RESET: u32 = 1;
pub const EVENT_REMOVED: u32 = 2;

loading::functions! {
    [] fn rte_thread_register() -> c_int;
    [] fn rte_thread_unregister();
    [unsafe] fn rte_dev_probe(device: *const c_char) -> c_int;
    [unsafe] fn rte_eth_dev_is_removed(port: u16) -> c_int;
    [unsafe] fn rte_eth_allmulticast_enable(port: u16) -> c_int;
    [unsafe] fn rte_mempool_in_use_count(pool: *const Mempool) -> c_uint;
    [] fn rte_eth_dev_socket_id(port: u16) -> c_int;
    [unsafe] fn rte_eth_dev_start(port: u16) -> c_int;
    [unsafe] fn rte_eth_promiscuous_enable(port: u16) -> c_int;
    [unsafe] fn rte_eth_dev_stop(port: u16) -> c_int;
    [unsafe] fn rte_eth_dev_close(port: u16) -> c_int;
    [unsafe] fn rte_pktmbuf_pool_create(
        name: *const c_char,
        count: c_uint,
        cache_size: c_uint,
        private_size: u16,
        data_room: u16,
        socket: c_int,
    ) -> *mut Mempool;
    [unsafe] fn rte_mempool_free(pool: *mut Mempool);
    [unsafe] fn rte_pktmbuf_free_bulk(mbufs: *mut *mut Mbuf, count: c_uint);

    [] fn uxdp_dpdk_errno() -> c_int;
    [unsafe] fn uxdp_dpdk_init(argc: c_int, argv: *mut *mut c_char) -> c_int;
    [] fn uxdp_dpdk_next_port(from: u16) -> c_int;
    [unsafe] fn uxdp_dpdk_info(port: u16, info: *mut Info) -> c_int;
    [unsafe] fn uxdp_dpdk_configure(port: u16, queues: u16, mtu: u32, chains: bool, checksums: bool) -> c_int;
    [unsafe] fn uxdp_dpdk_watch(port: u16, events: *mut u32, is_wanted: bool);
    [unsafe] fn uxdp_dpdk_remove_if_unused(device: *mut Device);
    [unsafe] fn uxdp_dpdk_offload_checksum(mbuf: *mut Mbuf, start: usize);
    [unsafe] fn uxdp_dpdk_linearize(mbuf: *mut Mbuf);
    [unsafe] fn uxdp_dpdk_set_up_queue(port: u16, queue: u16, ring_size: u16, pool: *mut Mempool) -> c_int;
    [unsafe] fn uxdp_dpdk_link(port: u16) -> c_int;
    /// `out` is an array of a pointer, a 32-bit length and a 32-bit capacity.
    [unsafe] fn uxdp_dpdk_fragments(mbuf: *const Mbuf, out: *mut c_void);
    [unsafe] fn uxdp_dpdk_append(pool: *mut Mempool, head: *mut Mbuf, bytes: *const u8, len: usize) -> *mut Mbuf;
    [unsafe] fn uxdp_dpdk_losses(port: u16, losses: *mut [u64; 4]) -> c_int;
    [unsafe] fn uxdp_dpdk_receive(port: u16, queue: u16, mbufs: *mut *mut Mbuf, count: u16) -> u16;
    [unsafe] fn uxdp_dpdk_send(port: u16, queue: u16, mbufs: *mut *mut Mbuf, count: u16) -> u16;
}
