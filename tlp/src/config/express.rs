//! The capabilities that every PCI Express function has (§7.5.2, §7.5.3).

use super::ConfigSpace;
use super::reg::cap;
use super::reg::express::*;
use crate::TagWidth;

/// The place of a function in the hierarchy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortType {
    /// An endpoint that can be reset and can use 10-bit tags.
    Endpoint,
    /// A switch's upstream port.
    Upstream,
    /// A switch's downstream port, with a hot-plug slot of this number.
    Downstream(u8),
}

/// Where a function's PCI Express capability stands.
#[derive(Clone, Copy, Debug)]
pub struct Express(pub u16);

/// 32 GT/s, 16 lanes. Only nominal: the network sets the speed.
const LINK: u32 = 5 | 16 << 4;

impl Express {
    /// Adds the power management and PCI Express capabilities, with 4 KiB payloads.
    pub fn add(space: &mut ConfigSpace, port: PortType) -> Self {
        // Version 3, D0 and D3hot, no reset in between.
        let power = space.add_capability(cap::POWER, 8);
        space.define(power + 2, 2, 3, 0);
        space.define(power + 4, 2, 1 << 3, 3);
        space.power_control = Some(power + 4);

        let at = space.add_capability(cap::EXPRESS, 0x3c);
        let flags = match port {
            PortType::Endpoint => 0x002,
            PortType::Upstream => 0x052,
            PortType::Downstream(_) => 0x162,
        };
        let (role_based_errors, completes_ten_bit_tags, routes_atomics) =
            (1 << 15, 1 << 16, 1 << 6);
        let device_caps = 5 | CAN_EXTENDED_TAGS | role_based_errors;
        space.define(at + FLAGS, 2, flags, 0);
        space.define(at + DEVICE_CAPS, 4, device_caps, 0);
        space.define(at + DEVICE_CONTROL, 2, 2 << MAX_READ_SHIFT | RELAXED_ORDERING, 0x71ff);
        space.define_clearable(at + DEVICE_STATUS, 2, 0xf);
        space.define(at + LINK_CAPS, 4, LINK | 1 << 22, 0);
        space.define(at + LINK_CONTROL, 2, 0, 0xc3);
        space.define(at + LINK_STATUS, 2, LINK, 0);
        space.define(at + DEVICE_CAPS_2, 4, completes_ten_bit_tags | routes_atomics, 0);
        space.define(at + DEVICE_CONTROL_2, 2, 0, BLOCK_ATOMICS);
        space.define(at + LINK_CAPS_2, 4, 0x3e, 0);
        space.define(at + LINK_CONTROL_2, 2, 5, 0xf);
        match port {
            PortType::Upstream => {}
            PortType::Endpoint => {
                space.define(at + DEVICE_CAPS, 4, device_caps | CAN_RESET, 0);
                let caps = completes_ten_bit_tags | CAN_REQUEST_TEN_BIT_TAGS | CAN_DISABLE_TIMEOUT;
                space.define(at + DEVICE_CAPS_2, 4, caps, 0);
                space.define(at + DEVICE_CONTROL_2, 2, 0, TEN_BIT_TAGS | DISABLE_TIMEOUT);
            }
            PortType::Downstream(slot) => {
                // It reports whether its link is active, and changes of bandwidth, which has none.
                let (reports, bandwidth_interrupts, slot) = (3 << 20, 3 << 10, u32::from(slot));
                let link = space.get(at + LINK_CAPS, 4) | reports | slot << 24;
                space.define(at + LINK_CAPS, 4, link, 0);
                space.define(at + LINK_CONTROL, 2, 0, 0xc3 | LINK_DISABLE | bandwidth_interrupts);
                // Hot-plug, by surprise too, and commands that complete at once.
                space.define(at + SLOT_CAPS, 4, 3 << 5 | 1 << 18 | slot << 19, 0);
                let interrupts = PRESENCE_INTERRUPT | HOT_PLUG_INTERRUPT | LINK_INTERRUPT;
                space.define(at + SLOT_CONTROL, 2, 0, interrupts);
                space.define_clearable(at + SLOT_STATUS, 2, PRESENCE_CHANGED | LINK_CHANGED);
            }
        }
        Self(at)
    }

    /// Lets an endpoint be told that it may use all function numbers as Requester IDs (§7.5.3.3),
    /// and leave the requests of each unordered with the others' (§2.4.1).
    pub fn add_phantoms(self, space: &mut ConfigSpace) {
        let caps = space.get(self.0 + DEVICE_CAPS, 4) | CAN_SEVEN_PHANTOMS;
        space.define(self.0 + DEVICE_CAPS, 4, caps, 0);
        space.allow(self.0 + DEVICE_CONTROL, 2, PHANTOM_FUNCTIONS);
        space.allow(self.0 + DEVICE_CONTROL_2, 2, ID_ORDERED_REQUESTS);
    }

    /// Whether it has been told so.
    pub fn has_phantoms(self, space: &ConfigSpace) -> bool {
        space.has(self.0 + DEVICE_CONTROL, PHANTOM_FUNCTIONS)
            && space.has(self.0 + DEVICE_CONTROL, RELAXED_ORDERING)
            && space.has(self.0 + DEVICE_CONTROL_2, ID_ORDERED_REQUESTS)
    }

    /// A Function Level Reset. What belongs to the link outlasts it (§6.6.2).
    pub fn reset_function(self, space: &mut ConfigSpace) {
        let kept = [
            (DEVICE_CAPS, 4, !0),
            (DEVICE_CONTROL, 2, 7 << MAX_PAYLOAD_SHIFT),
            (LINK_CONTROL, 2, !0),
            (LINK_CONTROL_2, 2, !0),
        ];
        let kept = kept.map(|(at, bytes, bits)| (self.0 + at, bytes, bits));
        let values = kept.map(|(at, bytes, bits)| space.get(at, bytes) & bits);
        space.reset();
        for ((at, bytes, bits), value) in kept.into_iter().zip(values) {
            space.set(at, bytes, space.get(at, bytes) & !bits | value);
        }
    }

    /// Shows the payload of a Set_Slot_Power_Limit message in Device Capabilities (§2.2.8.5).
    pub fn capture_power_limit(self, space: &mut ConfigSpace, limit: u16) {
        let others = space.get(self.0 + DEVICE_CAPS, 4) & !(0x3ff << 18);
        space.set(self.0 + DEVICE_CAPS, 4, others | u32::from(limit & 0x3ff) << 18);
    }

    /// Max_Payload_Size, as enabled.
    #[inline]
    pub fn max_payload(self, space: &ConfigSpace) -> usize {
        size(space.get(self.0 + DEVICE_CONTROL, 2), MAX_PAYLOAD_SHIFT)
    }

    /// Max_Read_Request_Size, as enabled.
    #[inline]
    pub fn max_read(self, space: &ConfigSpace) -> usize {
        size(space.get(self.0 + DEVICE_CONTROL, 2), MAX_READ_SHIFT)
    }

    /// The tags that are enabled.
    pub fn tag_width(self, space: &ConfigSpace) -> TagWidth {
        if space.has(self.0 + DEVICE_CONTROL_2, TEN_BIT_TAGS) {
            TagWidth::Ten
        } else if space.has(self.0 + DEVICE_CONTROL, EXTENDED_TAGS) {
            TagWidth::Eight
        } else {
            TagWidth::Five
        }
    }
}
