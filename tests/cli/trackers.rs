//! `train.report_to`
