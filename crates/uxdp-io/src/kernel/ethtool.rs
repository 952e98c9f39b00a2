//! The ethtool requests that uxdp makes.
//!
//! Each gets its command from `linux/ethtool_netlink.h` here. `netlink-bindings` 0.3 counts the
//! kernel's notifications among the commands, and so would send the numbers of others.

use netlink_bindings::ethtool::{OpChannelsGetDo, OpFeaturesGetDo, OpFeaturesSetDo, OpRingsGetDo, Request};

macro_rules! requests {
    ($($name:ident: $request:ident = $operation:ident, $command:literal;)*) => {$(
        pub fn $name(interface: u32) -> $request<'static> {
            let mut request = Request::new().$operation();
            request.header_mut().cmd = $command;
            request.encode().nested_header().push_dev_index(interface);
            request
        }
    )*};
}

requests! {
    get_features: OpFeaturesGetDo = op_features_get_do, 11;
    set_features: OpFeaturesSetDo = op_features_set_do, 12;
    get_rings: OpRingsGetDo = op_rings_get_do, 15;
    get_channels: OpChannelsGetDo = op_channels_get_do, 17;
}
