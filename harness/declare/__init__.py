"""What users declare: ops, cases, their options and their intent."""
