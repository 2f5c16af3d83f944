//! Tells the box's log when a path's network gets worse, or better again.

use dxpu_fabric::Link;

/// What was last seen of a path.
#[derive(Default)]
pub(crate) struct Health {
    failures: u64,
    lacks_cable: bool,
    narrow_mtu: Option<usize>,
}

impl Health {
    pub(crate) fn look(&mut self, path: u32, link: &Link) {
        let Some(cables) = link.terms().map(|terms| u64::from(terms.links)) else { return };
        let (failures, working) = (link.counters().cable_failures, link.counters().path_cables);
        // Each lane counts its own failures, but the cables that work are lane 0's.
        if std::mem::replace(&mut self.failures, failures) != failures && working < cables {
            self.lacks_cable = true;
            tracing::warn!("path {path} has lost a cable, and goes on with {working} of {cables}");
        } else if working == cables && std::mem::take(&mut self.lacks_cable) {
            tracing::info!("path {path} has all of its {cables} cables again");
        }
        if let Some((mtu, agreed)) = link.narrow_mtu()
            && self.narrow_mtu.replace(mtu) != Some(mtu)
        {
            tracing::warn!("path {path} has an MTU of {mtu}, though both ends allow {agreed}");
        }
    }
}
