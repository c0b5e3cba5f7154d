//! `peft serve`

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::num::NonZeroUsize;

use super::args::ServeArgs;
use super::overrides::overrides;
use crate::config::Layers;
use crate::env;
use crate::error::{Error, Result, quoted};
use crate::run::bundle::Bundle;
use crate::serve::{self, Guard, Loaded};

/// Unlike a flag, it does not show in the list of processes.
const KEY_VARIABLE: &str = "PEFT_API_KEY";

pub fn run(arguments: &ServeArgs) -> Result<()> {
    let ServeArgs { from, host, port, batch_size, set, .. } = arguments;
    let api_key = arguments.api_key.clone().or_else(|| env::variable(KEY_VARIABLE));
    if api_key.as_ref().is_some_and(|key| key.is_empty() || !key.chars().all(|c| c.is_ascii_graphic())) {
        return Err(Error::input(
            "the API key is empty, or has characters that a header cannot carry",
            "use ASCII, with no spaces",
        ));
    }
    let address: IpAddr = match host.as_str() {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        _ => host.parse().map_err(|_| {
            Error::input(format!("--host cannot be `{host}`"), "give an IP address, such as 0.0.0.0")
        })?,
    };
    if address != Ipv4Addr::LOCALHOST && api_key.is_none() {
        let cause = format!("--host {host} needs a key; only 127.0.0.1 is served without one");
        return Err(Error::input(cause, format!("add --api-key KEY, or set {KEY_VARIABLE}")));
    }

    let overrides = overrides(set, &["model."])?;
    let mut bundles = Vec::new();
    for folder in from {
        bundles.push((folder.as_path(), Bundle::open(folder, Layers::default(), overrides.clone())?));
    }
    // A port that is taken shows before the weights load. Requests wait until they have.
    let unusable = |cause| {
        Error::input(
            format!("cannot listen on {host}, port {port}: {cause}"),
            "give another --port or --host",
        )
    };
    let listener = TcpListener::bind((address, *port)).map_err(unusable)?;
    let bound = listener.local_addr().map_err(unusable)?;
    let loaded = Loaded::new(bundles)?;
    tracing::info!(
        "serving {} at http://{bound}/v1",
        quoted(loaded.served.iter().map(|served| &served.name))
    );
    serve::run(loaded, listener, Guard::new(api_key.as_deref()), batch_size.map(NonZeroUsize::get))
}
