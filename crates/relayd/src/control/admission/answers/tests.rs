use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Occasion::{Login, Recheck};
use super::*;

const START: Moment = Moment::START;
const TICK: Duration = Duration::from_micros(1);
const REFUSED: Result<bool, Fault> = Err(Fault::Transport(String::new()));
const BAD_GATEWAY: Result<bool, Fault> = Err(Fault::Reply(String::new()));

fn question(number: usize) -> Question {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&(number as u64).to_be_bytes());
    Question { key: NodeKey::from_bytes(key), ip: [192, 0, 2, 1].into(), edition: 0 }
}

/// A check that must reach the verifier.
fn check(answers: &mut Answers<usize>, number: usize, reply: Result<bool, Fault>, now: Moment) -> Answer {
    assert_eq!(answers.ask(question(number), Recheck, 0, now), Step::Start);
    let mut told = None;
    assert_eq!(answers.finish(question(number), reply, now, |_, answer| told = Some(answer)), None);
    told.unwrap()
}

#[test]
fn an_answer_is_reused_for_its_time_and_its_address() {
    for (allow, answer, lifetime) in
        [(true, Answer::Allowed, ALLOWED_FOR), (false, Answer::Denied, DENIED_FOR)]
    {
        let mut answers = Answers::new();
        assert_eq!(check(&mut answers, 1, Ok(allow), START), answer);
        assert_eq!(answers.ask(question(1), Login, 0, START + lifetime - TICK), Step::Done(answer));
        let moved = Question { ip: [192, 0, 2, 2].into(), ..question(1) };
        assert_eq!(answers.ask(moved, Login, 0, START), Step::Start);
        assert_eq!(answers.ask(question(1), Login, 0, START + lifetime), Step::Start);
    }
}

#[test]
fn logins_of_one_key_share_one_check() {
    let (mut answers, mut told) = (Answers::new(), Vec::new());
    assert_eq!(answers.ask(question(1), Login, 0, START), Step::Start);
    assert!((1..MERGED_CHECKS).all(|waiter| answers.ask(question(1), Login, waiter, START) == Step::Wait));
    assert_eq!(answers.ask(question(1), Login, 0, START), Step::Done(Answer::Busy));
    answers.finish(question(1), Ok(true), START, |waiter, answer| told.push((waiter, answer)));
    assert_eq!(told, (0..MERGED_CHECKS).map(|waiter| (waiter, Answer::Allowed)).collect::<Vec<_>>());
}

#[test]
fn an_outage_admits_those_whose_last_answer_was_a_recent_yes() {
    for (outage, stranger) in [(REFUSED, Answer::Unreachable), (BAD_GATEWAY, Answer::Unavailable)] {
        let (mut answers, end) = (Answers::new(), START + REMEMBERED_FOR);
        for (number, allow) in [(1, true), (2, true), (2, false)] {
            check(&mut answers, number, Ok(allow), START);
        }
        assert_eq!(check(&mut answers, 1, outage.clone(), end - TICK), Answer::Remembered);
        assert_eq!(check(&mut answers, 2, outage.clone(), end - TICK), stranger);
        assert_eq!(check(&mut answers, 3, outage.clone(), end - TICK), stranger);
        assert_eq!(check(&mut answers, 1, outage, end), stranger);
    }
}

#[test]
fn a_flood_neither_opens_the_door_nor_locks_a_member_out() {
    let (mut answers, now, member) = (Answers::new(), START + ALLOWED_FOR, usize::MAX);
    check(&mut answers, member, Ok(true), START);
    (0..2 * DENIED_KEYS)
        .for_each(|number| assert_eq!(check(&mut answers, number, Ok(false), START), Answer::Denied));
    for number in 0..RUNNING_CHECKS + QUEUED_CHECKS {
        let step = if number < RUNNING_CHECKS { Step::Start } else { Step::Wait };
        assert_eq!(answers.ask(question(number), Login, number, now), step);
    }
    assert_eq!(answers.ask(question(member - 1), Login, 0, now), Step::Done(Answer::Busy));
    assert_eq!(answers.ask(question(member), Login, 0, now), Step::Done(Answer::Remembered));

    let next = answers.finish(question(0), Ok(false), now + QUEUE_WAIT, |_, _| {});
    assert_eq!(next, Some(question(RUNNING_CHECKS)));
    let mut told = Vec::new();
    assert_eq!(
        answers.finish(question(1), Ok(false), now + QUEUE_WAIT + TICK, |_, answer| told.push(answer)),
        None
    );
    assert_eq!(told, [vec![Answer::Denied], vec![Answer::Busy; QUEUED_CHECKS - 1]].concat());
}

#[test]
fn a_shortage_is_no_outage_even_during_one() {
    let (mut answers, shortage) = (Answers::new(), || Err(Fault::Shortage(String::new())));
    check(&mut answers, 1, Ok(true), START);
    assert_eq!(check(&mut answers, 1, shortage(), START), Answer::Remembered);
    assert_eq!(check(&mut answers, 2, shortage(), START), Answer::Busy);
    assert!(!answers.is_down());
    assert_eq!(check(&mut answers, 2, REFUSED, START), Answer::Unreachable);
    assert_eq!(check(&mut answers, 2, shortage(), START), Answer::Busy);
}

#[test]
fn a_question_that_found_no_room_never_counts_as_unreachable() {
    let (mut answers, mut told) = (Answers::new(), Vec::new());
    check(&mut answers, 0, REFUSED, START);
    for number in 0..RUNNING_CHECKS + QUEUED_CHECKS {
        answers.ask(question(number), Login, number, START);
    }
    assert_eq!(answers.ask(question(usize::MAX), Login, 0, START), Step::Done(Answer::Unavailable));
    answers.finish(question(0), REFUSED, START + QUEUE_WAIT + TICK, |_, answer| told.push(answer));
    assert_eq!(told, [vec![Answer::Unreachable], vec![Answer::Unavailable; QUEUED_CHECKS]].concat());
}

#[test]
fn no_yes_from_before_a_reload_is_reused_after_it() {
    let mut answers = Answers::new();
    check(&mut answers, 1, Ok(true), START);
    assert_eq!(answers.ask(question(2), Login, 0, START), Step::Start);
    let edition = answers.next_edition();
    let [cached, running] = [1, 2].map(|number| Question { edition, ..question(number) });
    assert_eq!([cached, running].map(|anew| answers.ask(anew, Login, 0, START)), [Step::Start, Step::Start]);

    answers.finish(running, Ok(false), START, |_, _| {});
    answers.finish(question(2), Ok(true), START, |_, _| {});
    assert_eq!(answers.ask(running, Login, 0, START), Step::Done(Answer::Denied));
    answers.finish(cached, REFUSED, START, |_, answer| assert_eq!(answer, Answer::Remembered));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn each_waiter_is_answered_once_and_no_stranger_is_vouched_for(
        steps in prop::collection::vec((0..12usize, 0..100usize, 0..200u64), 0..600),
    ) {
        let (mut answers, mut now) = (Answers::new(), START);
        let (mut running, mut waiting, mut allowed) = (Vec::new(), HashMap::new(), HashMap::new());
        let drain = std::iter::repeat_n((0, 0, 0), steps.len());
        for (waiter, (action, number, millis)) in steps.into_iter().chain(drain).enumerate() {
            now = now + Duration::from_millis(millis);
            let mut told = Vec::new();
            if action >= 4 {
                waiting.insert(waiter, question(number));
                match answers.ask(question(number), Login, waiter, now) {
                    Step::Done(answer) => told.push((waiter, answer)),
                    Step::Start => {
                        prop_assert!(!running.contains(&question(number)));
                        running.push(question(number));
                    }
                    Step::Wait => {}
                }
            } else if !running.is_empty() {
                let done = running.swap_remove(number % running.len());
                let reply = [Ok(true), Ok(false), REFUSED, BAD_GATEWAY][action].clone();
                allowed.extend(reply.clone().map(|allow| (done, allow)));
                running.extend(answers.finish(done, reply, now, |waiter, answer| told.push((waiter, answer))));
            }
            prop_assert!(running.len() <= RUNNING_CHECKS);
            for (waiter, answer) in told {
                let is_member = allowed.get(&waiting.remove(&waiter).unwrap()) == Some(&true);
                prop_assert_eq!(matches!(answer, Answer::Allowed | Answer::Remembered), is_member);
            }
        }
        prop_assert!(waiting.is_empty() && answers.open.is_empty());
    }
}
