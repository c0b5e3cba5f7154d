//! XLM-RoBERTa is RoBERTa with another tokenizer.

use super::roberta;
use crate::model::family::Family;

pub const FAMILY: Family = Family {
    model_type: "xlm-roberta",
    class_prefix: "XLMRoberta",
    tokenizer_class: Some("XLMRobertaTokenizer"),
    ..roberta::FAMILY
};
