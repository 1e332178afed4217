"""Live objects to trees and back."""
