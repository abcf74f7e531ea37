//! A mode that is being left may have cut the node off from the API server. Its rules stay until
//! the other mode has synced, and that needs the API server. So these two go first.

use std::net::IpAddr;

use anyhow::{Context, Result};

use super::observe;
use crate::kernel::link::Links;
use crate::kernel::nftables::Ruleset;
use crate::kernel::own_table;
use crate::model::{Backend, Family, NamedChains, Table};
use crate::ownership::{Mode, catalog};

/// It drops new connections to the addresses of the Service range that no Service has.
const RANGE_CHAIN: &str = "cluster-ips-check";
const COMMENT: &str = "unproxy: this mode is being left";

/// Every Service goes on working. A kube-proxy that starts in the other mode undoes it.
pub fn clear(returning_to: Mode, api_servers: &[IpAddr]) -> Result<()> {
    if returning_to != Mode::Nftables {
        stop_dropping_the_service_range().context("cannot edit nftables mode's table")?;
    }
    if returning_to != Mode::Ipvs {
        give_up(api_servers).context("cannot take the API server's address off kube-ipvs0")?;
    }
    Ok(())
}

fn stop_dropping_the_service_range() -> Result<()> {
    let Some(mut ruleset) = Ruleset::open()? else {
        return Ok(());
    };
    let mut places = Vec::new();
    for family in Family::BOTH {
        let table = Table::new(Backend::Nft, family, catalog::NATIVE_TABLE);
        if ruleset.chain(&table, RANGE_CHAIN)?.is_some()
            && (ruleset.commented(family, &table.name, RANGE_CHAIN, COMMENT)?).is_empty()
        {
            places.push(NamedChains {
                backend: Backend::Nft,
                family,
                table: table.name,
                chains: vec![RANGE_CHAIN.into()],
            });
        }
    }
    match places.is_empty() {
        true => Ok(()),
        false => own_table::insert_returns(&places, COMMENT),
    }
}

/// IPVS mode makes an address the node's own if any Service has it.
fn give_up(api_servers: &[IpAddr]) -> Result<()> {
    let links = Links::open()?;
    let Some(link) = links.find(catalog::IPVS_LINK)? else {
        return Ok(());
    };
    for address in observe::addresses()? {
        if address.link == link.index && api_servers.contains(&address.net.addr()) {
            links.delete_address(address)?;
        }
    }
    Ok(())
}
