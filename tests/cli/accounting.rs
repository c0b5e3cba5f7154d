//! Each file, row and token is trained, held out, or left out because the user said so.
