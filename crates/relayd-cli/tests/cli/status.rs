use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use relayd_common::limits::operator::GUESTS;
use relayd_wire::status::Status;

use crate::rig::{
    Home, LOCAL, SESAME, assert_carried, eventually, exchange, fails, field, pair, start, succeeds,
};

#[test]
fn it_shows_who_is_sending_and_the_quota() {
    let home = Home::new();
    let (_relay, summary) = start(home.relayd(LOCAL).args(["--monthly-quota", "2TB"]));
    let command = format!("status --admin {}", field(&summary, "admin"));
    let seen = AtomicBool::new(false);
    let status = thread::scope(|scope| {
        scope.spawn(|| {
            (0..300).take_while(|_| !seen.load(Relaxed)).for_each(|_| assert_carried(pair(&summary)))
        });
        let ask = || serde_json::from_str::<Status>(&succeeds(home.relayd(&command).arg("--json"))).unwrap();
        let status = eventually(|| Some(ask()).filter(|status| !status.top_talkers.is_empty()));
        seen.store(true, Relaxed);
        status
    });
    let (talker, client) = (&status.top_talkers[0], &status.clients[0]);
    assert_eq!((&talker.name, talker.path.as_str()), (&client.key.to_string(), "derp"));
    assert!(client.bytes >= 1400 && talker.bytes_per_second > 0.0);

    let _idle = pair(&summary);
    let text = succeeds(&mut home.relayd(&command));
    assert!(
        ["of 2.0 TB", "days left", "Busiest clients", "nodekey:"].iter().all(|part| text.contains(part)),
        "{text}"
    );
    fails(
        &mut home.relayd(&format!("status --admin {}", field(&summary, "DERP"))),
        1,
        &["not the admin listener"],
    );
}

#[test]
fn guests_are_bounded_and_need_what_the_other_routes_need() {
    let (_relay, summary) = start(Home::new().relayd(LOCAL).env("RELAYD_ADMIN_TOKEN", "sesame"));
    let invite = |headers: &str| {
        exchange(field(&summary, "admin"), &format!("POST /v1/guests HTTP/1.0\r\n{headers}\r\n"))[9..12]
            .to_owned()
    };
    assert_eq!(invite(""), "401");
    assert!((0..GUESTS / 2).all(|_| invite(SESAME) == "200"));
    assert_eq!(invite(SESAME), "503");
}
