"""The graph engine: live objects to trees and back. docs/architecture.md gives its rules."""
