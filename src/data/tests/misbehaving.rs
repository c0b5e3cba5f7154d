//! Random chats under templates that misbehave in each known way, and in any mixture of those ways.

use std::collections::BTreeSet;

use peft_kernels::random::Key;
use serde_json::{Value, json};

use super::super::Batch;
use super::{Loaded, answers, load_with_positions};
use crate::data::Example;
use crate::data::layout::{Chat, turn};

const TEMPLATE: &str = "\
{%- set ns = namespace(last_question=-1) %}
{%- for m in messages if m.role == 'user' %}{% set ns.last_question = m %}{% endfor %}
{%- set system = messages[0].content if messages[0].role == 'system' %}
{%- if tools %}{{ '<|im_start|>tools\n' ~ tools | tojson ~ '<|im_end|>' }}{% endif %}
{%- set ns.is_past = true %}
{%- for m in messages if m.role != 'system' or habits.system == 'first' %}
{%- if m == ns.last_question %}{% set ns.is_past = false %}{% endif %}
{{- '<|im_start|>' ~ m.role ~ (' ' ~ loop.index if habits.numbers and m.role == 'user' else '') ~ '\n' }}
{%- if habits.system == 'last' and system and loop.last and m.role == 'user' %}{{ system ~ '\n' }}{% endif %}
{%- set content = m.content %}
{%- if m.role == 'assistant' %}REASONING{% endif %}
{%- if not (m.tool_calls and habits.calls == 'alone') %}{{ content | trim if habits.trims else content }}{% endif %}
{%- for call in (m.tool_calls or [])[:1 if habits.calls == 'first' else 9] %}
{%- if habits.needs_ids and (call.id or '') | length != 9 %}{{ raise_exception('ids have 9 letters') }}{% endif %}
{{- '\n[call]' ~ call.function | tojson }}
{%- endfor %}
{{- '\n' if habits.pads and m.role == 'tool' and not loop.last }}
{{- habits.closer }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}OPENING
{%- elif habits.final_eos %}{{ eos_token }}{% endif %}";

/// Each way to write an answer's reasoning, with what the generation prompt then ends in.
const REASONING: [(&str, &str); 6] = [
    ("", ""),
    ("{{ '[why]' ~ m.thinking ~ '[so]' if m.thinking }}", ""),
    ("{{ '[why]' ~ m.thinking ~ '[so]' if m.thinking and not ns.is_past }}", "{{ '[why]' }}"),
    ("{{ '<think>' ~ m.reasoning_content ~ '</think>' if loop.last }}", ""),
    (
        "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content and not ns.is_past }}",
        "{{ '<think></think>' if enable_thinking is false }}",
    ),
    ("{% set content = content.split('</think>')[-1] %}", "{{ '<think>\n' }}"),
];

struct Dice {
    key: Key,
    throws: u64,
}

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.throws += 1;
        self.key.with(self.throws).bits() as usize % count
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A text around a word that no other text has.
    fn text(&mut self) -> String {
        let before = self.pick(&["", "", " ", "\n", "<", "assistant\n", "é"]);
        let after = self.pick(&["", "", ".", "\n", " {{ 1 }}"]);
        format!("{before}zq{}qz{after}", self.throws)
    }
}

fn words(text: &str) -> BTreeSet<String> {
    text.split("zq").skip(1).filter_map(|rest| Some(rest.split_once("qz")?.0.to_owned())).collect()
}

struct Case {
    template: String,
    habits: Value,
    reasoning: usize,
    messages: Vec<Value>,
    variables: Value,
}

impl Case {
    fn new(seed: u64) -> Self {
        let dice = &mut Dice { key: Key::new(seed), throws: 0 };
        let habits = json!({
            "system": dice.pick(&["first", "first", "first", "last", "last", "nowhere"]),
            "calls": dice.pick(&["all", "all", "all", "first", "alone"]),
            "closer": dice.pick(&["<|im_end|>\n", "<|im_end|>", " </s>", "[end]\n", "[end]</s>", "\n\n"]),
            "final_eos": dice.one_in(4),
            "trims": dice.one_in(3),
            "pads": dice.one_in(3),
            "numbers": dice.one_in(5),
            "needs_ids": dice.one_in(5),
        });
        let reasoning = dice.below(REASONING.len());
        let (written, opening) = REASONING[reasoning];
        let body = TEMPLATE.replace("REASONING", written).replace("OPENING", opening);
        let mut variables = json!({});
        if reasoning == 4 && dice.one_in(3) {
            variables["enable_thinking"] = false.into();
        }
        if dice.one_in(2) {
            variables["tools"] = json!([{ "type": "function", "function": { "name": dice.text() } }]);
        }
        let messages = Self::messages(dice, !variables["tools"].is_null());
        Self {
            template: format!("{{%- set habits = {habits} %}}\n{body}"),
            habits,
            reasoning,
            messages,
            variables,
        }
    }

    fn messages(dice: &mut Dice, has_tools: bool) -> Vec<Value> {
        let thinks = dice.one_in(2);
        let answer = |dice: &mut Dice, content: String| {
            let mut answer = turn("assistant", &content);
            if thinks && !dice.one_in(3) {
                answer["reasoning_content"] = dice.text().into();
            }
            if dice.one_in(5) {
                answer["weight"] = 0.into();
            }
            answer
        };
        let mut messages = Vec::from_iter(dice.one_in(2).then(|| turn("system", &dice.text())));
        for _ in 0..dice.pick(&[1, 1, 2, 2, 3, 3, 4, 18]) {
            messages.push(turn("user", &dice.text()));
            while has_tools && dice.one_in(3) {
                let content = if dice.one_in(4) { dice.text() } else { String::new() };
                let mut calling = answer(dice, content);
                let count = dice.pick(&[1, 1, 2]);
                let call = |_| json!({ "type": "function", "function": { "name": "f", "arguments": { "a": dice.text() } } });
                calling["tool_calls"] = (0..count).map(call).collect();
                messages.push(calling);
                messages.extend((0..count).map(|_| turn("tool", &dice.text())));
            }
            let content = dice.text();
            messages.push(answer(dice, content));
        }
        messages.last_mut().unwrap().as_object_mut().unwrap().shift_remove("weight");
        messages
    }

    fn trained(&self) -> impl Iterator<Item = (usize, &Value)> {
        let is_trained =
            |(_, message): &(_, &Value)| message["role"] == "assistant" && message["weight"].is_null();
        self.messages.iter().enumerate().filter(is_trained)
    }

    /// Whether the template has no place for some of the chat.
    fn loses(&self) -> bool {
        let has_place_for_reasoning = self.reasoning != 0 && self.variables["enable_thinking"] != false;
        let has_place_for_system = match self.habits["system"].as_str().unwrap() {
            "last" => self.trained().any(|(index, _)| self.messages[index - 1]["role"] == "user"),
            place => place == "first",
        };
        let loses_calls =
            |message: &Value| match (message["tool_calls"].as_array(), self.habits["calls"].as_str()) {
                (Some(calls), Some("first")) => calls.len() > 1,
                (Some(_), Some("alone")) => message["content"] != "",
                _ => false,
            };
        (self.messages[0]["role"] == "system" && !has_place_for_system)
            || (self.trained().any(|(_, answer)| answer["reasoning_content"].is_string())
                && !has_place_for_reasoning)
            || self.messages.iter().any(loses_calls)
    }

    fn row(&self) -> Value {
        let mut arguments = self.variables.clone();
        let tools = arguments.as_object_mut().unwrap().shift_remove("tools");
        json!({ "messages": self.messages, "tools": tools, "chat_template_kwargs": arguments })
    }

    /// What serving sends for message `index`, given the keys and the ids that this template wants.
    fn prompt(&self, loaded: &Loaded, index: usize) -> Vec<u32> {
        let mut chat = Chat::new(self.messages[..index].to_vec());
        chat.variables = self.variables.as_object().unwrap().clone();
        for message in &mut chat.messages {
            message["thinking"] = message["reasoning_content"].clone();
            for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
                call["id"] = "123456789".into();
            }
        }
        let text = loaded.tokenizer.chat_template().unwrap().render(&chat, &chat.messages, true).unwrap();
        loaded.tokenizer.definition().encode(text, false).unwrap().get_ids().to_vec()
    }

    fn check(&self, loaded: &Loaded, example: &Example) {
        let decode = |tokens: &[u32]| loaded.tokenizer.decode(tokens).unwrap();
        let stops = loaded.tokenizer.stop_tokens();
        let answers = answers(example);
        assert_eq!(answers.len(), self.trained().count());
        for (index, message) in self.trained() {
            let prompt = self.prompt(loaded, index);
            let (_, answer) =
                answers.iter().find(|(before, _)| *before == prompt).expect("an answer has its prompt");
            let text = decode(answer);
            assert_eq!(words(&text), words(&message.to_string()), "{text}");
            assert!(text.contains(message["content"].as_str().unwrap().trim()), "{text}");
            assert_eq!(
                answer.iter().position(|token| stops.contains(token)),
                Some(answer.len() - 1),
                "{text}"
            );
            assert_eq!(text.contains("[end]"), self.habits["closer"] == "[end]</s>", "{text}");

            let whole = decode(&prompt) + &text;
            let last_turn = whole.rsplit("<|im_start|>").next().unwrap();
            for (opening, closing) in [("<think>", "</think>"), ("[why]", "[so]")] {
                let counts = [opening, closing].map(|tag| last_turn.matches(tag).count());
                assert!(counts == [0, 0] || counts == [1, 1], "{last_turn}");
            }
        }
        let mut written = self.row();
        for message in written["messages"].as_array_mut().unwrap() {
            if message["weight"] == 0 {
                message["reasoning_content"] = Value::Null;
            }
        }
        let seen = words(&String::from_iter(example.sequences().map(|sequence| decode(&sequence.tokens))));
        assert!(words(&written.to_string()).is_subset(&seen));
    }
}

/// Each target of a batch, after the tokens that it attends to.
fn contexts(Batch { input, targets, .. }: &Batch) -> Vec<Vec<u32>> {
    let context = |(output, target): (&u32, &u32)| {
        let output = *output as usize;
        let segment = input.segments.iter().find(|segment| segment.queries.contains(&output)).unwrap();
        let seen = Vec::from_iter(segment.parent.clone().chain(segment.keys.start..=output));
        assert!(seen.iter().map(|key| input.positions[*key] as usize).eq(0..seen.len()));
        seen.iter().map(|key| input.tokens[*key]).chain([*target]).collect()
    };
    input.outputs.iter().zip(targets).map(context).collect()
}

fn wanted_contexts(example: &Example) -> BTreeSet<Vec<u32>> {
    let of_sequence = |sequence: Example| {
        Vec::from_iter(sequence.targets().map(|(at, _)| sequence.tokens[..at + 2].to_vec()))
    };
    example.sequences().flat_map(of_sequence).collect()
}

fn assert_has_targets(got: &[Vec<u32>], example: &Example) {
    assert_eq!(got.len(), example.target_count());
    assert!(BTreeSet::from_iter(got.iter().cloned()) == wanted_contexts(example));
}

fn load(case: &Case, row: &Value, task: &str) -> Option<Loaded> {
    let loaded = load_with_positions(row, &case.template, &[&format!("train.task={task}")]);
    assert_eq!(loaded.is_err(), case.loses(), "{:?}", loaded.as_ref().err());
    loaded.ok()
}

#[test]
fn nothing_is_lost_and_each_answer_is_trained_after_its_prompt_with_one_end() {
    let mut counts = [0; 3];
    for seed in 0..250 {
        let case = Case::new(seed);
        println!("seed {seed}: {} {} {}", case.habits, case.reasoning, case.row());
        let Some(loaded) = load(&case, &case.row(), "sft") else {
            counts[0] += 1;
            continue;
        };
        let example = loaded.train.examples.get(0);
        counts[1 + usize::from(!example.branches.is_empty())] += 1;
        case.check(&loaded, &example);
        if case.messages.len() < 12 {
            let batch = Batch::of_texts(&loaded.train.examples, &[0], None, true);
            assert_has_targets(&contexts(&batch), &example);
            assert!(batch.input.tokens.len() < example.token_count());
        }
    }
    assert!(counts.iter().all(|count| *count > 30), "refused, whole and split: {counts:?}");
}

#[test]
fn the_same_holds_for_both_sides_of_a_pair() {
    let mut split_pairs = 0;
    for seed in 1000..1120 {
        let mut case = Case::new(seed);
        let start = case.messages.iter().position(|message| message["role"] == "assistant").unwrap();
        let mut other = case.messages[start..].to_vec();
        *other.last_mut().unwrap() = turn("assistant", "zq0qz");
        if case.loses() || case.messages.len() >= 12 {
            continue;
        }
        let mut row = case.row();
        row.as_object_mut().unwrap().shift_remove("messages");
        row["prompt"] = case.messages[..start].into();
        row["chosen"] = case.messages[start..].into();
        row["rejected"] = other.clone().into();
        println!("seed {seed}: {} {} {row}", case.habits, case.reasoning);
        let loaded = load(&case, &row, "dpo").unwrap();
        let chosen = loaded.train.examples.get(0);
        let rejected = chosen.sides().last().unwrap();
        case.check(&loaded, &chosen);
        case.messages.splice(start.., other);
        case.check(&loaded, rejected);

        let batch = Batch::of_pairs(&loaded.train.examples, &[0], seed % 2 == 0);
        let contexts = contexts(&batch);
        assert_has_targets(&contexts[batch.pairs[0].chosen.clone()], &chosen);
        assert_has_targets(&contexts[batch.pairs[0].rejected.clone()], rejected);
        split_pairs += usize::from(!rejected.branches.is_empty());
    }
    assert!(split_pairs > 10, "{split_pairs}");
}
