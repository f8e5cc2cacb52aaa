//! Machines by name: their usage, their limits, and keeping them out.

use std::fs;
use std::path::Path;
use std::time::Duration;

use relayd::{Builder, ErrorKind, Limits, Relay, TenantLimits};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;
use relayd_wire::wireguard::key_text;

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

/// Ann's laptop, Ann's phone and a server.
fn with_keys(directory: &Path) -> (Builder, [SecretKey; 3]) {
    let secrets = [(); 3].map(|()| SecretKey::generate());
    let [laptop, phone, server] = secrets.each_ref().map(SecretKey::node_key);
    let lines = format!(
        "{laptop} lab name=laptop user=ann\n{phone} name=phone user=ann lab\n{server} name=server tag:ci"
    );
    fs::write(directory.join("keys"), lines).unwrap();
    (builder().allow_keys_file(directory.join("keys")).state_dir(directory.join("state")), secrets)
}

fn used(relay: &Relay, name: &str) -> u64 {
    let rows = relay.usage(None).unwrap().into_iter().filter(|row| row.machine.name() == name);
    rows.flat_map(|row| row.bytes.into_values()).sum()
}

fn refusal(relay: &Relay, secret: &SecretKey) -> String {
    let (_, (kind, text)) = Client::apply(relay, secret, &[]);
    assert_eq!(kind, kind::HEALTH);
    String::from_utf8(text).unwrap()
}

#[test]
fn usage_is_counted_without_a_limit_and_outlasts_restarts_and_keys() {
    let directory = tempfile::tempdir().unwrap();
    for round in 1..=2 {
        let (builder, [laptop, _, server]) = with_keys(directory.path());
        let relay = builder.start().unwrap();
        let mut a = Client::log_in_as(&relay, &laptop);
        a.pass(&mut Client::log_in_as(&relay, &server), &[1; 1000]);
        wait_until("the usage", || used(&relay, "laptop") == round * 1037);
        assert_eq!(relay.stats().tenant_usage["lab"].bytes, round * 1037);
        let listed = relay.sessions().clients.into_iter().find(|client| client.key == a.key).unwrap();
        assert_eq!(listed.machine.unwrap().to_string(), "laptop (ann)");
        assert_eq!(relay.usage(Some("../format")).unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[test]
fn a_damaged_ledger_is_kept_and_listed_and_stops_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let (builder, [laptop, _, server]) = with_keys(directory.path());
    let send = || {
        let relay = builder.clone().start().unwrap();
        Client::log_in_as(&relay, &laptop).pass(&mut Client::log_in_as(&relay, &server), &[1; 1000]);
        wait_until("the usage", || used(&relay, "laptop") == 1037);
        Vec::from_iter(relay.problems().iter().map(|problem| problem.kind))
    };
    assert!(send().is_empty());
    fs::write(directory.path().join("state/ledger.db"), "{").unwrap();
    assert_eq!(send(), ["ledger_damaged"]);
    assert_eq!(fs::read_to_string(directory.path().join("state/ledger.db.damaged-1")).unwrap(), "{");
}

#[test]
fn a_kick_outlasts_a_restart_and_a_second_relay_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let (builder, [laptop, ..]) = with_keys(directory.path());
    let first = builder.clone().start().unwrap();
    first.kick("laptop", Duration::from_secs(590)).unwrap();
    assert!(
        builder.clone().start().unwrap_err().to_string().contains("give this one its own with state-dir")
    );
    builder.check().unwrap();
    first.shutdown();
    assert!(refusal(&builder.start().unwrap(), &laptop).contains("for the next 10 min"));
}

#[test]
fn a_users_new_quota_counts_what_was_sent_before_it_and_spares_others() {
    let directory = tempfile::tempdir().unwrap();
    let (builder, secrets) = with_keys(directory.path());
    let relay = builder.clone().start().unwrap();
    let [mut laptop, mut phone, mut server] =
        secrets.each_ref().map(|secret| Client::log_in_as(&relay, secret));
    laptop.pass(&mut server, &[1; 1000]);
    laptop.ping();
    relay
        .reconfigure(
            builder.limits(Limits::new().machines("user:ann", TenantLimits::new().monthly_quota(1000))),
        )
        .unwrap();

    let (kind, text) = phone.next().unwrap();
    assert!(kind == kind::HEALTH && String::from_utf8(text).unwrap().contains("its user or tag"));
    phone.send(server.key, b"data");
    phone.ping();
    server.pass(&mut phone, b"still passes");
    assert_eq!(relay.stats().dropped("derp", "over_quota"), 1);
    assert!(
        relay
            .problems()
            .iter()
            .any(|problem| problem.kind == "over_quota" && problem.seen.contains("user:ann"))
    );
}

#[test]
fn a_kick_and_a_block_end_a_machine_and_keep_it_out_until_they_are_lifted() {
    let directory = tempfile::tempdir().unwrap();
    let (builder, secrets) = with_keys(directory.path());
    let relay = builder.clone().start().unwrap();
    let [mut laptop, mut phone, mut server] =
        secrets.each_ref().map(|secret| Client::log_in_as(&relay, secret));

    assert_eq!(relay.kick("lab/Laptop", Duration::from_secs(590)).unwrap(), ["laptop"]);
    laptop.assert_closed();
    assert!(refusal(&relay, &secrets[0]).contains("for the next 10 min"));
    phone.pass(&mut server, b"spared");
    relay.kick("lab/laptop", Duration::ZERO).unwrap();
    Client::log_in_as(&relay, &secrets[0]).ping();

    relay.reconfigure(builder.clone().limits(Limits::new().block("tag:ci"))).unwrap();
    server.assert_closed();
    assert!(refusal(&relay, &secrets[2]).contains("blocked"));
    assert!(relay.reconfigure(builder.clone().limits(Limits::new().block("tag:"))).is_err());
    assert!(relay.problems().iter().any(|problem| problem.kind == "reload_refused"));
    relay.reconfigure(builder).unwrap();
    Client::log_in_as(&relay, &secrets[2]).ping();
    assert!(relay.problems().is_empty());
    wait_until("the count", || relay.stats().closed("blocked") == 2);
}

#[test]
fn hub_members_have_names_usage_and_can_be_kicked() {
    let builder = Relay::builder().shards(1).wireguard_hub(([127, 0, 0, 1], 0).into());
    let name = |builder: Builder, (name, byte)| {
        builder.wireguard_peer("home", format!("{name}={}", key_text(&[byte; 32])))
    };
    let relay = [("nas", 1), ("pi", 2)].into_iter().fold(builder, name).start().unwrap();
    let hub = relay.addresses().wireguard_hub.unwrap();
    let _members = crate::wireguard::shake_hands(&relay, hub);
    wait_until("the session", || !relay.sessions().flows.is_empty());
    let mut names = relay.sessions().flows[0].names.clone();
    names.sort();
    assert!(names == ["nas", "pi"] && used(&relay, "nas") + used(&relay, "pi") > 0);

    assert_eq!(relay.kick("pi", Duration::from_secs(60)).unwrap(), ["pi"]);
    assert!(relay.sessions().flows.is_empty());
}
