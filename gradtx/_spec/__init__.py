"""Describing what is asked for: values, arguments, errors, trees and selectors."""
